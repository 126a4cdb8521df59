"""Computes, before the first step, the reference model's log-probabilities that the cache does not have."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from shardrun.trainer.batching.sampler import Sampler
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import fetch_weights
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.examples import Group, Split, read_group
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.engine.state import RankContext
from shardrun.trainer.evaluation.runner import cut_into_rounds
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.objectives import objective_class
from shardrun.trainer.objectives.passes import Model, summed_log_probs
from shardrun.trainer.objectives.reference import ReferenceTable
from shardrun.trainer.resolving.job import Resolved
from shardrun.trainer.run.cache import note_use
from shardrun.trainer.run.checksums import checksum
from shardrun.trainer.run.progress import report
from shardrun.trainer.run.stopping import Stopped

# The ranks meet, and can be stopped, after about so many micro-batches each.
_MICRO_BATCHES_IN_A_ROUND = 16
_SAVE_SECONDS = 30


class Batch(NamedTuple):
    """The groups that one call of `Objective.prepare` will get."""

    split: Split
    indices: Sequence[int]


def _training_batches(job: Job, split: Split, sampler: Sampler, first_step: int) -> list[Batch]:
    """The steps from `first_step` on. Unless the objective pairs up a step's groups, each group is listed once."""
    batches, unseen = [], np.ones(len(split.group_starts) - 1, bool)
    left, by_step = len(unseen), objective_class(job).pairs_up_groups
    for step in range(first_step, sampler.total_steps + 1):
        indices = sampler.indices(step)
        if not by_step:
            indices = [index for index in dict.fromkeys(indices) if unseen[index]]
            unseen[indices], left = False, left - len(indices)
        if indices:
            batches.append(Batch(split, indices))
        if not left:
            break
    return batches


def _evaluation_batches(job: Job, *splits: Split | None) -> list[Batch]:
    """The splits in the rounds in which an objective that compares groups is evaluated."""
    return [
        Batch(split, indices)
        for split in splits
        if split
        for indices in cut_into_rounds(split.rows[split.group_starts[:-1]], job.train.global_batch_size)
    ]


@dataclass
class ReferencePass:
    """Fills a table with what the objective will ask of it for these batches. It is the same on every rank."""

    job: Job
    table: ReferenceTable
    batches: Sequence[Batch]
    say: Callable[[str], None]
    should_stop: Callable[[], bool] = bool
    on_saved: Callable[[int], None] = lambda known: None
    """Is told how many values the cache holds, each time that it has grown."""
    _done: int = 0
    """How many of the batches have been looked at."""

    def _missing(self) -> Iterator[Group]:
        wanted = objective_class(self.job).reference_groups
        while self._done < len(self.batches):
            split, indices = self.batches[self._done]
            for group in wanted([read_group(split, index) for index in indices]):
                if any(self.table.get(example) is None for example in group.examples):
                    yield group
            self._done += 1
            report(f"{self._done:,} of {len(self.batches):,} batches")
            self.table.ranks.beat()

    def is_needed(self) -> bool:
        return next(self._missing(), None) is not None

    def _rounds(self, tokens: int) -> Iterator[list[Group]]:
        groups, size = list[Group](), 0
        for group in self._missing():
            groups.append(group)
            size += sum(len(example.input_ids) for example in group.examples)
            if size >= tokens:
                yield groups
                groups, size = [], 0
        if groups:
            yield groups

    def _save(self) -> None:
        try:
            self.table.save()
        except OSError as error:
            self.say(
                f"warning: The reference's log-probabilities cannot be cached in {self.table.folder} "
                f"({error.strerror}), so the next start computes them again. Set SHARDRUN_CACHE to another folder."
            )
        else:
            self.on_saved(len(self.table))

    def run(self, reference: Model, budget: int) -> None:
        """Computes the missing log-probabilities with this model. A collective, which caches its work if stopped."""
        ranks, saved_at = self.table.ranks, time.monotonic()
        self.say("Computing the reference model's log-probabilities.")
        for groups in self._rounds(_MICRO_BATCHES_IN_A_ROUND * budget * ranks.world_size):
            self.table.add(summed_log_probs(reference, groups, budget))
            agreed = ranks.all_reduce(
                {"stop": self.should_stop(), "due": time.monotonic() - saved_at > _SAVE_SECONDS}
            )
            if agreed["stop"] or agreed["due"]:
                self._save()
                self.say(f"reference {self._done / len(self.batches):.0%}")
                saved_at = time.monotonic()
            if agreed["stop"]:
                raise Stopped
        self._save()


def reference_pass_for_training(
    resolved: Resolved, context: RankContext, plan: Plan, sampler: Sampler, first_step: int
) -> ReferencePass | None:
    """Prepares the pass over the rest of the run's rows, or returns None without a reference. A collective."""
    job, data, recorder = resolved.job, resolved.data, context.recorder
    if not objective_class(job).needs_reference(job):
        return None
    # Besides the plan, these decide which examples share a micro-batch.
    weights = [source.weight for source in job.data.train]
    batching = [
        data.fingerprint,
        job.objective.name,
        job.train.seed,
        job.train.global_batch_size,
        job.data.shuffle,
        weights,
    ]
    with context.watchdog.paused():
        table = ReferenceTable((resolved.second or resolved).spec, plan, context.ranks, batching)
    note_use(table.folder, job.output)
    batches = _training_batches(job, data.train, sampler, first_step) + _evaluation_batches(
        job, data.eval, data.test
    )
    return ReferencePass(
        job,
        table,
        batches,
        recorder.say,
        context.asked_to_stop,
        lambda known: recorder.status(reference_cached=known),
    )


def reference_pass_for_scoring(
    job: Job, reference: ModelSpec, split: Split, plan: Plan, ranks: Ranks
) -> ReferencePass:
    """Prepares the pass over one split, for `shardrun eval`. A collective."""
    fetch_weights(reference.files)
    batching = [
        checksum(np.ascontiguousarray(split.lengths)),
        job.objective.name,
        job.train.global_batch_size,
    ]
    say = partial(print, file=sys.stderr) if ranks.is_main else lambda text: None
    return ReferencePass(
        job, ReferenceTable(reference, plan, ranks, batching), _evaluation_batches(job, split), say
    )
