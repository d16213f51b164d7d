"""Running a policy on episodes, and recording them. Start with `runner.py` and `loop.py`."""
