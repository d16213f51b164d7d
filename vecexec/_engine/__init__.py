"""Stepping, resetting and tasking envs. Executors and samplers all stand on `Engine`."""
