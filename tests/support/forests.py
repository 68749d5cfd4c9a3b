"""Random batches of token runs, with the pools that they read and write."""

import numpy as np

from onelook.ops.batch import NO_SLOT, Batch, Run

ROWS, SLOTS = 1024, 16


def ragged_batch(lengths, seed=0, cached=37):
    """Each run continues nothing, a cached prefix in slot 0, or an earlier run. Rows are scattered over the pool."""
    rng = np.random.default_rng(seed)
    free = rng.permutation(ROWS)
    parents, used, runs = [(NO_SLOT, free[:0]), (0, free[:cached])], cached, []
    for number, length in enumerate(lengths, start=1):
        source, context = parents[number - 1 if number <= 4 else rng.integers(len(parents))]
        context = np.concatenate([context, free[used : used + length]])
        used += length
        leaf = number == len(lengths)
        runs.append(Run(length, source, NO_SLOT if leaf else number, context, output=leaf or number % 2 == 0))
        parents.append((number, context))
    return Batch(tuple(runs))


def chain(lengths):
    """One prompt, cut into runs of these lengths."""
    ends = np.cumsum(lengths).tolist()
    runs = (
        Run(n, i - 1 if i else NO_SLOT, i, np.arange(end), output=False)
        for i, (n, end) in enumerate(zip(lengths, ends, strict=True))
    )
    return Batch(tuple(runs))
