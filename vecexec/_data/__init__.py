"""Observations, actions and infos as arrays, and files of them."""
