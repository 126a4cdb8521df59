"""Picks the rows to hold out, from their classes and `data.seed` alone. A row's windows always stay together."""

import numpy as np

_AUTO_SHARE, _AUTO_ROWS = 0.05, 1000


def held_out_count(size: int | float | str, rows: int) -> int:
    if isinstance(size, str):
        return min(int(rows * _AUTO_SHARE), _AUTO_ROWS)
    return size if isinstance(size, int) else max(round(size * rows), size > 0)


def shuffled(rows: np.ndarray, seed: int) -> np.ndarray:
    # NumPy promises a stable stream for its raw generators only, not for `permutation`.
    return rows[np.argsort(np.random.PCG64(seed).random_raw(len(rows)), kind="stable")]


def stratified(order: np.ndarray, classes: np.ndarray, held: int) -> np.ndarray:
    """Reorders shuffled rows so that the first `held` have a fair share of each class. `classes` has each row's class.

    Each class gives one row before any gives two, and keeps one for training. Further rows are ordered by Webster's
    method: the k-th row of a class of n has the priority (k - 1/2) / n, and the lowest goes first.
    """
    _, own, sizes = np.unique(classes[order], return_inverse=True, return_counts=True)
    by_class = np.argsort(own, kind="stable")
    rank = np.empty(len(order), np.int64)
    rank[by_class] = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    turn = (rank + 0.5) / sizes[own] - (rank == 0) + 2 * (rank == sizes[own] - 1)
    is_held = np.zeros(len(order), bool)
    is_held[np.argsort(turn, kind="stable")[:held]] = True
    return np.concatenate([order[is_held], order[~is_held]])
