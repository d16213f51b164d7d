"""Keeping the user's globals in workers as the caller has them. Read in this order:

sync         the rule, and when to look and to deliver
watch        in the caller: who has changed what, with `usage` for what the envs use
tracked      one object there, with `values` for the parts of any object
mirror       in a worker: repeating the edits, with `set_up` for what it leaves to its envs
registry     Gymnasium's ids
"""
