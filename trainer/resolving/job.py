"""`resolve`, by which the launcher and the ranks turn a job into the same model, data and identity."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardrun.trainer.batching.facts import data_facts
from shardrun.trainer.checkpoint.run_identity import RunIdentity
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import ModelFiles
from shardrun.trainer.data.examples import DataFacts, PreparedData, read_group
from shardrun.trainer.data.labels.class_weights import class_weights
from shardrun.trainer.data.prepare.splits import prepare_data
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.model.adapters.continued import check_new_tokens
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.objectives import objective_class
from shardrun.trainer.planning.memory.measuring import measure_model
from shardrun.trainer.planning.workload import Workload
from shardrun.trainer.resolving.identity import identify
from shardrun.trainer.resolving.second_model import SecondModel, check_second_model, find_second_model
from shardrun.trainer.resolving.spec import model_spec, row_encoder, with_labels
from shardrun.trainer.run.migrations import job_as_begun
from shardrun.trainer.tasks import load_task


@dataclass(frozen=True)
class Resolved:
    """A job with its model and its data. Its methods read no weights, and change nothing in the run folder."""

    job: Job
    """The job, with each `auto` key of `data` decided. Those of `execution` are the plan's to decide."""
    spec: ModelSpec
    data: PreparedData
    stored: RunIdentity | None
    """The identity of the run that the job goes on with, if that has begun."""

    @cached_property
    def second(self) -> SecondModel | None:
        """The teacher, or a reference that is another model. Not every command needs it, so it is found lazily."""
        return find_second_model(self.job, self.stored)

    @cached_property
    def facts(self) -> DataFacts:
        return data_facts(self.job, self.data)

    @cached_property
    def class_weights(self) -> np.ndarray | None:
        return class_weights(self.job, self.data)

    def check_trainable(self) -> None:
        """Raises `UserError` if the class weights, a user's objective or the second model do not suit the data."""
        _ = self.class_weights
        objective_class(self.job).metrics_for(self.job, read_group(self.data.train, 0))
        if self.second:
            check_second_model(self.second, self.spec, self.data)

    def identity(self, ranks: Ranks | None = None) -> RunIdentity:
        """Takes the checksums of all that the result depends on. With `ranks`, a collective that shares the reading."""
        return identify(self.job, self.spec, self.data, self.second, ranks)

    def workload(self) -> Workload:
        return workload_of(self.job, self.spec, self.second, self.facts)


def resolve(job: Job, stored: RunIdentity | None = None, files: ModelFiles | None = None) -> Resolved:
    """Decides the job's `auto` keys, describes its model, and tokenizes its data or finds that in the cache.

    With `stored`, the keys keep the values that the run began with. `files` are the model's, if already found.
    """
    if stored:
        job = job_as_begun(job, stored.job)
    spec, resolve_keys = model_spec(job, files), load_task(job).resolve_keys
    if resolve_keys and (values := resolve_keys(job, spec)):
        job = job.updated(values)
        spec = model_spec(job, spec.files)  # `data.problem` picks the task's parts.
    check_new_tokens(spec)
    data = prepare_data(job, row_encoder(job, spec))
    return Resolved(job, with_labels(job, spec, data.label_names), data, stored)


def resolve_model(job: Job, label_names: Sequence[str]) -> ModelSpec:
    """The part of `resolve` that needs no data, for a trained model whose `auto` keys and labels are known."""
    return with_labels(job, model_spec(job), label_names)


def workload_of(job: Job, spec: ModelSpec, second: SecondModel | None, facts: DataFacts | None) -> Workload:
    """Measures the models, which takes about a second. Without `facts`, the planner assumes the examples' lengths."""
    return Workload(spec.as_held(job), measure_model(spec, second.spec if second else None), facts)
