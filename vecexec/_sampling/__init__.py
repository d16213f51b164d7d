"""Running a policy on episodes, and recording them. Start with `runner.py` and `loop.py`.

A *trial* is a series of episodes on one task, across which the policy keeps its state. A *job* is
some trials of one task that run one after the other in one env. A *chunk* is the jobs or steps that
one `Loop` runs in one go, and the *plan* holds what all chunks of a call have in common. A sampler
makes its jobs in `quota.py`, and a collector in `rollouts.py`.
"""
