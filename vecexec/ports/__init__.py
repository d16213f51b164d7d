"""Classes and functions with the names that ProMP, garage, Pyrado and rlstructures gave them.

Each one is built directly on an engine or a runner, as `Executor` and `Sampler` are.
"""
