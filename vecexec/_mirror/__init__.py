"""Keeping a worker's copy of the user's classes and globals as the caller has them."""
