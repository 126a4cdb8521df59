"""Running a model over a split: spread over the ranks, each example once, a bounded round at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from shardrun.trainer.data.examples import Split
from shardrun.trainer.data.feed import work_for
from shardrun.trainer.stopping import Stopped

if TYPE_CHECKING:
    from shardrun.trainer.backends.base import Backend, Inputs
    from shardrun.trainer.tasks.base import Task

T = TypeVar("T")

_EXAMPLES_PER_RANK = 64


@dataclass(frozen=True)
class Runner:
    task: Task
    backend: Backend
    budget: int
    warn: Callable[[str], None]
    should_stop: Callable[[], bool] = bool
    unwatched: Callable[[], AbstractContextManager[None]] = nullcontext
    """To put around long work on one rank, such as running generated programs, so that it is no hang."""

    def rounds(self, count: int) -> Iterator[range]:
        """Between rounds the ranks agree on whether they have been asked to stop."""
        size = _EXAMPLES_PER_RANK * self.backend.ranks.world_size
        for start in range(0, count, size):
            if self.backend.ranks.gather_numbers(self.should_stop()).any():
                raise Stopped
            yield range(start, min(start + size, count))

    def apply(
        self, function: Callable[[Any, Inputs], T], split: Split, indices: Sequence[int]
    ) -> Iterator[tuple[list[int], T]]:
        """This rank's share: for each of its micro-batches, the examples' indices and the function's result."""
        work = work_for(self.task, self.backend, indices, [split[index] for index in indices], self.budget)
        for batch, members in work.micro_batches:
            result = self.backend.infer(function, batch.inputs)
            if members:
                yield members, result
