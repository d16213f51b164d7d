"""Observations, actions and infos as arrays, and the file format of `Paths`.

A `FlatSpace` lays a nested space out as a list of arrays, one per *leaf*. The infos of a batch are
`Records` if all rows have the same keys, types and shapes, and otherwise a `Table`. Users get both
as a dict of arrays, in which the *mask* `_key` says which rows have `key`, as in Gymnasium.
"""
