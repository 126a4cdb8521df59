"""Each step's groups and this rank's micro-batches of them, prepared while the step before it runs."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardrun.trainer.batching.batcher import Batcher, MicroBatch
from shardrun.trainer.batching.lazy_groups import LazyGroups, lengths_of
from shardrun.trainer.batching.sampler import Sampler, cut_to, length_limit
from shardrun.trainer.config.job import Train
from shardrun.trainer.data.examples import Group, Split, group_lengths, read_group

_STEPS_AHEAD = 2


class StepBatch(NamedTuple):
    """One step's groups for all ranks together, and this rank's micro-batches of about `budget` tokens each."""

    groups: LazyGroups
    budget: int
    micro_batches: list[MicroBatch]


class StepLoader:
    """Loads any step by its number. With `prefetch`, a thread collates the next steps meanwhile."""

    def __init__(
        self, train: Train, split: Split, sampler: Sampler, batcher: Batcher, prefetch: bool
    ) -> None:
        self._train, self._split, self._sampler, self._batcher = train, split, sampler, batcher
        self._longest, self._group_lengths = int(split.lengths.max()), group_lengths(split)
        self._thread = ThreadPoolExecutor(1, "prefetch") if prefetch else None
        self._ready: dict[tuple[int, int], Future[StepBatch]] = {}
        self.waited_seconds = 0.0
        """How long all calls of `load` and `rebalance` have kept their caller waiting."""

    def _build(self, step: int, budget: int) -> StepBatch:
        indices = self._sampler.indices(step)
        limit = length_limit(self._train.length_curriculum, step, self._longest)

        def read(position: int) -> Group:
            group = read_group(self._split, indices[position])
            if limit:
                return replace(group, examples=tuple(cut_to(example, limit) for example in group.examples))
            return group

        groups = LazyGroups(read, self._group_lengths[indices])
        return StepBatch(groups, budget, self._batcher.own_micro_batches(groups, budget))

    def load(self, step: int, budget: int) -> StepBatch:
        """Returns a step's batch, cut into micro-batches of about `budget` tokens. Steps count from 1.

        Pass it through `rebalance` before running it.
        """
        started = time.perf_counter()
        if thread := self._thread:
            last = min(step + _STEPS_AHEAD, self._sampler.total_steps)
            wanted = [(later, budget) for later in range(step, last + 1)]
            self._ready = {key: self._ready.get(key) or thread.submit(self._build, *key) for key in wanted}
        batch = self._ready[step, budget].result() if thread else self._build(step, budget)
        self.waited_seconds += time.perf_counter() - started
        return batch

    def rebalance(self, batch: StepBatch, groups: Sequence[Group], budget: int) -> StepBatch:
        """Returns the batch to run for these groups and this token budget, with its dummy micro-batches.

        What was collated is kept if the groups have the same examples, and only their `extras` are new. It is a
        collective if the batcher is `in_lockstep`.
        """
        if not isinstance(groups, LazyGroups):
            same = [id(each.examples) for each in groups] == [id(each.examples) for each in batch.groups]
            groups = LazyGroups(groups.__getitem__, batch.groups.lengths if same else lengths_of(groups))
        if budget == batch.budget and groups.lengths is batch.groups.lengths:
            positions = {id(group): position for position, group in batch.groups.known.items()}
            own = [
                micro._replace(groups=[groups[positions[id(group)]] for group in micro.groups])
                for micro in batch.micro_batches
                if not micro.is_dummy
            ]
        else:
            started = time.perf_counter()
            own = self._batcher.own_micro_batches(groups, budget)
            self.waited_seconds += time.perf_counter() - started
        return StepBatch(groups, budget, self._batcher.with_dummies(own))

    def heaviest(self, first_step: int, budget: int) -> MicroBatch:
        """A micro-batch as large as any that the steps from `first_step` on can bring."""
        steps, lengths = range(first_step, self._sampler.total_steps + 1), self._group_lengths
        if not steps:
            return self._batcher.dummy()
        if len(steps) < self._sampler.steps_per_epoch:
            indices = np.concatenate([self._sampler.indices(step) for step in steps])
        else:
            indices = np.arange(len(lengths))
        size = -(-self._train.global_batch_size // self._batcher.share_count)
        longest = indices[np.argsort(-lengths[indices], kind="stable")[:size]]
        return self._batcher.largest([read_group(self._split, int(index)) for index in longest], budget)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)
