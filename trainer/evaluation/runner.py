"""Runs a model over groups without gradients, each group on one rank, in rounds that bound the memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.config.job import Eval
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.examples import Group
from shardrun.trainer.generation.batches import GenerationRequest, generate
from shardrun.trainer.objectives.base import Objective
from shardrun.trainer.run.progress import counted, report
from shardrun.trainer.run.stopping import Stopped

_GROUPS_PER_RANK = 128


def cut_into_rounds(rows: np.ndarray, size: int) -> Iterator[range]:
    """Yields ranges of `size` group indices, each extended to its last row's end. `rows` is each group's row id."""
    start = 0
    while start < len(rows):
        end = min(start + size, len(rows))
        while end < len(rows) and rows[end] == rows[end - 1]:
            end += 1
        yield range(start, end)
        start = end


class GroupOutput(NamedTuple):
    """What the model gives for one group."""

    sums: dict[str, float]
    """The group's `loss` and the objective's metrics, not yet divided."""
    divisor: float
    logits: list[np.ndarray]
    """One array for each of its examples, if the task predicts from logits."""


@dataclass(frozen=True)
class Runner:
    """A loaded model, ready for evaluation or prediction. Its methods are collectives with equal arguments."""

    objective: Objective
    plan: Plan
    """The live plan, as it is when the evaluation starts."""
    warn: Callable[[str], None]
    should_stop: Callable[[], bool] = bool
    unwatched: Callable[[], AbstractContextManager[None]] = nullcontext
    """Pauses the watchdog around long work on one rank, such as running generated programs."""

    @property
    def backend(self) -> Backend:
        return self.objective.backend

    def generate(
        self, settings: Eval, requests: Sequence[GenerationRequest], temperature: float = 0.0
    ) -> list[str]:
        return generate(self.objective.policy, self.plan, settings, requests, temperature)

    def rounds(self, rows: np.ndarray, divisor: int = 1) -> Iterator[range]:
        """Yields ranges of group indices, and never splits a row. Raises `Stopped` between rounds if asked to stop.

        `rows`, (groups,), is each group's row id. `divisor` shrinks the rounds, for rows that are generated
        several times.
        """
        job, size = self.objective.job, max(1, _GROUPS_PER_RANK // divisor) * self.backend.ranks.world_size
        for indices in cut_into_rounds(
            rows, job.train.global_batch_size if self.objective.compares_groups(job) else size
        ):
            if self.backend.ranks.all_reduce({"stop": self.should_stop()})["stop"]:
                raise Stopped
            report(f"{indices.start:,} of {len(rows):,} examples")
            yield indices

    def _outputs(self, model: Any, inputs: Inputs, groups: Sequence[Group]) -> dict[int, GroupOutput]:
        loss = self.objective.loss(model, inputs, groups)
        columns = {name: values.tolist() for name, values in {"loss": loss.per_group, **loss.metrics}.items()}
        logits = [] if loss.logits is None else list(loss.logits.float().cpu().numpy())
        spans = pairwise(accumulate((len(group.examples) for group in groups), initial=0))
        return {
            group.index: GroupOutput(
                {name: values[at] for name, values in columns.items()},
                self.objective.divisor(group),
                logits[start:end],
            )
            for at, (group, (start, end)) in enumerate(zip(groups, spans, strict=True))
        }

    def outputs(self, groups: Sequence[Group]) -> list[GroupOutput]:
        """The output of every group, on every rank. The groups' indices must differ."""
        groups, mine = self.objective.prepare(groups, self.plan.micro_batch_tokens), dict[int, GroupOutput]()
        batches = self.objective.batcher.micro_batches(groups, self.plan.micro_batch_tokens)
        for batch in counted(batches, len(batches), "micro-batches"):
            outputs = self.backend.infer(partial(self._outputs, groups=batch.groups), batch.inputs)
            if not batch.is_dummy:
                mine |= outputs
        found = {
            index: output for part in self.backend.ranks.all_gather(mine) for index, output in part.items()
        }
        return [found[group.index] for group in groups]
