"""Stepping, resetting and tasking envs. Executors and samplers are faces over `Engine`."""
