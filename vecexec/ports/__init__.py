"""Interfaces of other libraries, each built on an engine or a runner of its own."""
