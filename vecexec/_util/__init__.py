"""Small tools that know nothing of envs or workers."""
