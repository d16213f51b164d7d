"""Keeping the user's globals in workers as the caller has them. Start with `sync.py`."""
