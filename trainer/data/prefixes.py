"""Finding the tokens that examples start with alike, so that they are computed once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardrun.trainer.data.examples import IGNORED, Example

# Sharing fewer tokens saves less than the longer attention calls cost.
SHORTEST_PREFIX = 8


class Group(NamedTuple):
    prefix: int
    members: list[int]


def needed_tokens(example: Example) -> np.ndarray:
    """A causal model's input: nothing from the last label on affects the loss."""
    labelled = np.flatnonzero(example.labels[1:] != IGNORED)
    return example.input_ids[: labelled[-1] + 1 if len(labelled) else 1]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    # Each example keeps a token of its own.
    limit = min(len(first), len(second)) - 1
    different = np.flatnonzero(first[:limit] != second[:limit])
    return int(different[0]) if len(different) else limit


def group_by_prefix(rows: Sequence[np.ndarray]) -> list[Group]:
    """The groups that leave the fewest tokens to compute, with one shared prefix each."""
    order = sorted(range(len(rows)), key=lambda index: rows[index].astype(">u4").tobytes())
    common = np.array([_common_length(rows[a], rows[b]) for a, b in pairwise(order)], dtype=np.int64)
    common[common < SHORTEST_PREFIX] = 0
    # In sorted order a group is a run. saved[end] is the most that the rows before `end` can save.
    saved = np.zeros(len(rows) + 1, dtype=np.int64)
    last_run = [(0, 0)]
    for end in range(1, len(rows) + 1):
        prefixes = np.concatenate([[0], np.minimum.accumulate(common[: end - 1][::-1])])
        totals = saved[:end][::-1] + prefixes * np.arange(end)
        others = int(totals.argmax())
        saved[end] = totals[others]
        last_run.append((others + 1, int(prefixes[others])))
    groups, end = [], len(rows)
    while end:
        size, prefix = last_run[end]
        groups.append(Group(prefix, sorted(order[end - size : end])))
        end -= size
    return sorted(groups, key=lambda group: group.members[0])


def ungrouped(count: int) -> list[Group]:
    return [Group(0, [index]) for index in range(count)]
