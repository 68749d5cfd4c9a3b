"""The prefix tree, the cache, the scheduler and the `Engine` over them.

To follow a request, read `engine.py`, `preparing.py` and then the loop in `worker.py`. `docs/architecture.md` numbers
the steps, and defines the words that this package uses: job, plan, round, slice, slot and mark.
"""
