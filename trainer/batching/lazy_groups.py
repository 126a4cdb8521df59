"""A step's groups, read from the data only as they are used, so that a rank reads few besides its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardrun.trainer.data.examples import Extras, Group


class LazyGroups(Sequence[Group]):
    """A sequence whose group at a position is `read(position)`, which is called at most once for each."""

    def __init__(self, read: Callable[[int], Group], lengths: np.ndarray) -> None:
        self._read = read
        self.lengths = lengths
        """The number of tokens in each group, (groups,). Sequences that share this array have the same examples."""
        self.known: dict[int, Group] = {}
        """The groups that have been read, by position."""

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, position: Any) -> Any:
        chosen = range(len(self))[position]
        if isinstance(chosen, range):
            return [self[at] for at in chosen]
        if chosen not in self.known:
            self.known[chosen] = self._read(chosen)
        return self.known[chosen]


def lengths_of(groups: Sequence[Group]) -> np.ndarray:
    """The number of tokens in each group, (groups,), without reading any that is lazy."""
    if isinstance(groups, LazyGroups):
        return groups.lengths
    return np.array([sum(len(example.input_ids) for example in group.examples) for group in groups], np.int64)


def with_extras(groups: Sequence[Group], extras: Callable[[Group], Extras]) -> LazyGroups:
    """The same groups, each of which gets its `extras` when it is first used."""
    return LazyGroups(lambda at: replace(groups[at], extras=extras(groups[at])), lengths_of(groups))
