"""This rank's micro-batches for each step, prepared while the step before it runs."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from shardrun.trainer.data.examples import Example, Split
from shardrun.trainer.data.micro_batches import share_out
from shardrun.trainer.data.order import Order, cut_to, length_limit

if TYPE_CHECKING:
    from shardrun.trainer.backends.base import Backend
    from shardrun.trainer.tasks.base import Batch, Task

_STEPS_AHEAD = 2


class MicroBatch(NamedTuple):
    batch: Batch
    indices: list[int]
    """Of its examples in the split. A blank, which must get no weight, has none."""


@dataclass(frozen=True)
class Work:
    """`labels`, `tokens` and `indices` are those of all ranks together."""

    micro_batches: list[MicroBatch]
    labels: int
    tokens: int
    indices: Sequence[int]


def blank(task: Task) -> MicroBatch:
    return MicroBatch(task.collate([task.blank_example()]), [])


def work_for(
    task: Task, backend: Backend, indices: Sequence[int], examples: Sequence[Example], budget: int
) -> Work:
    """Every rank works out every rank's share, so they agree without a word."""
    ranks = backend.ranks
    shares = share_out(task.items(examples), ranks.world_size)
    mine = task.micro_batches(shares[ranks.rank], budget)
    count = max(len(task.micro_batches(share, budget)) for share in shares) if backend.in_lockstep else 1
    micro_batches = [
        MicroBatch(
            task.collate([examples[item.position] for item in items]), [indices[i.position] for i in items]
        )
        for items in mine
    ]
    micro_batches += [blank(task) for _ in range(count - len(mine))]
    if ranks.device.type == "cuda":
        # Copies from pinned memory overlap with the micro-batch before.
        with torch.cuda.device(ranks.device):
            for inputs in (micro_batch.batch.inputs for micro_batch in micro_batches):
                inputs |= {key: value.pin_memory() for key, value in inputs.items() if torch.is_tensor(value)}
    labels = sum(task.label_count(example) for example in examples)
    return Work(micro_batches, labels, sum(task.token_count(example) for example in examples), indices)


class Feed:
    def __init__(self, task: Task, backend: Backend, split: Split, order: Order, ahead: bool) -> None:
        self._task, self._backend, self._split, self._order = task, backend, split, order
        self._longest = int(split.lengths.max())
        self._worker = ThreadPoolExecutor(1, "feed") if ahead else None
        self._ready: dict[tuple[int, int], Future[Work]] = {}

    def _build(self, step: int, budget: int) -> Work:
        indices = self._order.indices(step)
        examples = [self._split[index] for index in indices]
        if limit := length_limit(self._task.job.train.length_curriculum, step, self._longest):
            examples = [cut_to(example, limit) for example in examples]
        return work_for(self._task, self._backend, indices, examples, budget)

    def work(self, step: int, budget: int) -> Work:
        if self._worker is None:
            return self._build(step, budget)
        wanted = [
            (later, budget) for later in range(step, min(step + _STEPS_AHEAD, self._order.total_steps) + 1)
        ]
        self._ready = {key: self._ready.get(key) or self._worker.submit(self._build, *key) for key in wanted}
        return self._ready[step, budget].result()

    def heaviest(self, first_step: int, budget: int) -> MicroBatch:
        """A micro-batch as large as any that the remaining steps can bring."""
        steps = range(first_step, self._order.total_steps + 1)
        if not steps:
            return blank(self._task)
        if len(steps) < self._order.steps_per_epoch:
            indices = np.concatenate([self._order.indices(step) for step in steps])
        else:
            indices = np.arange(len(self._split))
        size = -(-self._task.job.train.global_batch_size // self._backend.ranks.world_size)
        longest = indices[np.argsort(-self._split.lengths[indices], kind="stable")[:size]]
        examples = [self._split[int(index)] for index in longest]
        batches = self._task.micro_batches(self._task.items(examples), budget)
        positions = [item.position for item in batches[0]]
        return MicroBatch(self._task.collate([examples[at] for at in positions]), longest[positions].tolist())

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(cancel_futures=True)
