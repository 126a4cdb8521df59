"""Finds the prefixes that examples share, so that each is computed once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardrun.trainer.data.examples import IGNORED, Example

# Sharing fewer tokens saves less than the longer attention calls cost.
SHORTEST_PREFIX = 8


class SharedPrefix(NamedTuple):
    """A set of rows, given by their indices, whose first `length` tokens are the same."""

    length: int
    members: list[int]


def needed_tokens(example: Example) -> np.ndarray:
    """The tokens that a causal model must be given. Nothing from the last label on affects the loss."""
    labelled = np.flatnonzero(example.labels[1:] != IGNORED)
    return example.input_ids[: labelled[-1] + 1 if len(labelled) else 1]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    # Each example keeps a token of its own.
    limit = min(len(first), len(second)) - 1
    different = np.flatnonzero(first[:limit] != second[:limit])
    return int(different[0]) if len(different) else limit


def shared_prefixes(rows: Sequence[np.ndarray]) -> list[SharedPrefix]:
    """Divides the rows into sets with one shared prefix each, so that the fewest tokens are left to compute.

    Each row is (length,) token ids. A row that shares nothing is a set of its own with a prefix of length 0.

    1. Sort the rows, so that those with a common prefix are neighbours.
    2. Measure the common prefix of each pair of neighbours: (rows - 1,).
    3. Cut the sorted rows into runs by dynamic programming. A run's prefix is the shortest of its pairs', and
       is saved once for each row but the first.
    4. Walk back from the end to read off the best cuts.
    """
    order = sorted(range(len(rows)), key=lambda index: rows[index].astype(">u4").tobytes())
    common = np.array([_common_length(rows[a], rows[b]) for a, b in pairwise(order)], dtype=np.int64)
    common[common < SHORTEST_PREFIX] = 0
    # In sorted order a set is a run. saved[end] is the most that the rows before `end` can save.
    saved = np.zeros(len(rows) + 1, dtype=np.int64)
    last_run = [(0, 0)]
    for end in range(1, len(rows) + 1):
        prefixes = np.concatenate([[0], np.minimum.accumulate(common[: end - 1][::-1])])
        totals = saved[:end][::-1] + prefixes * np.arange(end)
        others = int(totals.argmax())
        saved[end] = totals[others]
        last_run.append((others + 1, int(prefixes[others])))
    found, end = [], len(rows)
    while end:
        size, prefix = last_run[end]
        found.append(SharedPrefix(prefix, sorted(order[end - size : end])))
        end -= size
    return sorted(found, key=lambda shared: shared.members[0])


def no_prefixes(count: int) -> list[SharedPrefix]:
    """What `shared_prefixes` returns for `count` rows that share nothing."""
    return [SharedPrefix(0, [index]) for index in range(count)]
