"""Batched twins of Gymnasium's own envs, which give the bits of the single envs."""
