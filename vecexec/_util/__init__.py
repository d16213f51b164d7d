"""Small helpers that the other packages share. They depend on nothing of ours but `_os`."""
