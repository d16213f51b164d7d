"""Seeds, and the random generators of envs, policies and the process."""
