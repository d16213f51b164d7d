"""Seeds, and separate random streams for code that draws from `np.random`, `random` or torch.

`seeding.py` derives every seed. `sources.py` finds out which generators some code uses,
`streams.py` swaps those while that code runs, and `wrapper.py` does so for an env.
"""
