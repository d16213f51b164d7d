"""Keeping the user's globals in workers as the caller has them. Read in this order:

sync         when to look and to deliver
usage        what some code uses, with `code` for one function and `values` for one object
watch        the caller's looks, with `tracking` for who has changed what
mirror       a worker's repeating the edits, with `per_process` for what it keeps
registry     Gymnasium's ids
"""
