"""Running Python objects in other processes. Nothing in here knows what an env is."""
