"""Many requests at once: files of requests and folders of screenshots in, resumable answers and sheets out.

`onelook.batch` is the entry point, and `run.py` shows a run from start to end.
"""

IN_FLIGHT = 32
"""How many requests are in flight at once, unless the caller says otherwise."""
