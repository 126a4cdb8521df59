"""Running a model over examples: spread over the ranks, each example once, a bounded round at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shardrun.trainer.data.examples import Example
from shardrun.trainer.data.feed import work_for
from shardrun.trainer.stopping import Stopped

if TYPE_CHECKING:
    from shardrun.trainer.backends.base import Backend
    from shardrun.trainer.tasks.base import Task

_EXAMPLES_PER_RANK = 128


class Output(NamedTuple):
    loss: float
    logits: np.ndarray | None
    """For the tasks that predict from them."""


@dataclass(frozen=True)
class Runner:
    task: Task
    backend: Backend
    budget: int
    warn: Callable[[str], None]
    should_stop: Callable[[], bool] = bool
    unwatched: Callable[[], AbstractContextManager[None]] = nullcontext
    """To put around long work on one rank, such as running generated programs, so that it is no hang."""

    def rounds(self, rows: np.ndarray, divisor: int = 1) -> Iterator[range]:
        """Of examples, never parting a row's. Between them the ranks agree on whether to stop."""
        size, start = max(1, _EXAMPLES_PER_RANK // divisor) * self.backend.ranks.world_size, 0
        while start < len(rows):
            if self.backend.ranks.gather_numbers(self.should_stop()).any():
                raise Stopped
            end = min(start + size, len(rows))
            while end < len(rows) and rows[end] == rows[end - 1]:
                end += 1
            yield range(start, end)
            start = end

    def _forward(self, model: Any, inputs: dict[str, Any]) -> list[Output]:
        losses = self.task.loss(model, inputs)
        sums = losses.per_example.tolist()
        wanted = losses.logits is not None and not self.task.generates
        logits = (
            losses.logits.float().cpu().numpy()
            if losses.logits is not None and wanted
            else [None] * len(sums)
        )
        return list(map(Output, sums, logits))

    def outputs(self, examples: Sequence[Example]) -> list[Output]:
        """Of every example, on every rank."""
        work = work_for(self.task, self.backend, range(len(examples)), examples, self.budget)
        mine: dict[int, Output] = {}
        for batch, members in work.micro_batches:
            mine |= zip(members, self.backend.infer(self._forward, batch.inputs), strict=False)
        found = {index: output for part in self.backend.ranks.gather(mine) for index, output in part.items()}
        return [found[index] for index in range(len(examples))]
