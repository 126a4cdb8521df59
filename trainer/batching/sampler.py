"""Which groups make up each step: a pure function of the data, the seed and the step."""

import math
from collections.abc import Sequence

import numpy as np

from shardrun.trainer.config.job import Curriculum, Job
from shardrun.trainer.data.examples import Example, Split, group_sources
from shardrun.trainer.util.errors import UserError

_MOST_DRAWS = 500_000_000  # An epoch's order takes 8 bytes for each, on every rank.


def _draws(count: int, weight: float) -> int:
    return max(1, round(count * weight)) if count else 0


def examples_per_epoch(split: Split) -> int:
    """How many groups an epoch draws, with each source counted by its weight."""
    counts = np.bincount(group_sources(split), minlength=len(split.source_weights))
    for name, count, weight in zip(split.source_names, counts.tolist(), split.source_weights, strict=True):
        if count * weight > max(count, _MOST_DRAWS):
            raise UserError(
                f"data.train: a weight of {weight:g} draws {name} over {_MOST_DRAWS:,} times in one epoch. "
                "Scale all the weights down, and set the run's length with train.epochs."
            )
    return sum(_draws(int(count), weight) for count, weight in zip(counts, split.source_weights, strict=True))


def steps_per_epoch(job: Job, examples: int) -> int:
    return math.ceil(examples / job.train.global_batch_size)


def total_steps(job: Job, examples: int) -> int:
    """The run's length: `train.max_steps`, or else `train.epochs` over `examples` groups per epoch, rounded up."""
    return job.train.max_steps or math.ceil(round(job.train.epochs * steps_per_epoch(job, examples), 6))


class Sampler:
    """Gives the groups of any step. It has no position to save, so a run resumes on any world size."""

    def __init__(self, job: Job, split: Split) -> None:
        self._job, self._weights, self._sources = job, split.source_weights, group_sources(split)
        examples = examples_per_epoch(split)
        self.steps_per_epoch = steps_per_epoch(job, examples)
        self.total_steps = total_steps(job, examples)
        self._latest = (-1, np.empty(0, dtype=np.int64))

    def _epoch(self, epoch: int) -> np.ndarray:
        latest, order = self._latest
        if latest == epoch:
            return order
        # NumPy freezes RandomState's stream for good, so a checkpoint outlives an upgrade.
        random = np.random.RandomState([self._job.train.seed % 2**32, epoch])
        parts = []
        for source, weight in enumerate(self._weights):
            members = np.flatnonzero(self._sources == source)
            passes, rest = divmod(_draws(len(members), weight), max(len(members), 1))
            parts += [members] * passes
            if rest:
                parts.append(np.sort(random.permutation(members)[:rest]))
        order = np.concatenate(parts)
        if self._job.data.shuffle:
            random.shuffle(order)
        self._latest = (epoch, order)
        return order

    def indices(self, step: int) -> Sequence[int]:
        """The indices of the step's groups in the split, for all ranks together. Steps count from 1."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        size = self._job.train.global_batch_size
        return self._epoch(epoch)[batch * size : (batch + 1) * size].tolist()


def length_limit(curriculum: Curriculum | None, step: int, longest: int) -> int | None:
    """The length that the curriculum cuts this step's examples to, or None once it is over."""
    if curriculum is None or step > curriculum.steps:
        return None
    return curriculum.start + max(0, longest - curriculum.start) * (step - 1) // curriculum.steps


def cut_to(example: Example, limit: int) -> Example:
    """Keeps the first `limit` tokens, or as many more as it takes to reach the first label."""
    end = max(limit, example.first_label + 1)
    return Example(example.input_ids[:end], example.labels[:end])
