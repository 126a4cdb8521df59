"""Refuses the job keys that would have no effect on this run.

A value that the run folder's stored job already has is accepted, so that every stored run still opens and resumes. That
is why these checks are not validators of `Job`.
"""

from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from shardrun.trainer.config.identity import learning_keys
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError

Idle = Iterable[tuple[str, str]]
"""Dotted keys that would have no effect, each with the reason."""


def _is_set(job: Job, key: str) -> bool:
    section, _, name = key.partition(".")
    values = getattr(job, section)
    return bool(getattr(values, name) != type(values).model_fields[name].default)


def _is_stored(job: Job, key: str) -> bool:
    with suppress(UserError):
        if (run := RunFolder.of(job)).job_file.is_file():
            return bool(attrgetter(key)(run.read_job()) == attrgetter(key)(job))
    return False


def _refuse(job: Job, idle: Idle, resumes: bool = False) -> None:
    for key, reason in idle:
        if resumes and key in learning_keys(job):  # A checkpoint, even another folder's, fixes these keys.
            continue
        if _is_set(job, key) and not _is_stored(job, key):
            raise UserError(f"{key} would have no effect. {reason} Remove {key}.")


def _idle_in_job(job: Job) -> Idle:
    train = job.train
    if not job.optimizer_traits.has_betas:
        yield "train.betas", f"It is for AdamW, and train.optimizer is {train.optimizer}."
    if train.schedule != "wsd":
        for key in ("train.decay_ratio", "train.decay_steps"):
            yield key, f"It is for the schedule wsd, and train.schedule is {train.schedule}."
    if train.schedule == "constant":
        yield "train.min_learning_rate", "The rate never decays under train.schedule=constant."
    if Path(job.model.name).is_dir() and job.model.revision != "main":
        yield "model.revision", f"It is for a model on the Hub, and {job.model.name} is a folder."
    if not job.traits.causal:
        yield "model.template_args", f"It is for a chat template, which the task {job.task} does not use."
    if not job.eval.best:
        yield "eval.greater_is_better", "It is about eval.best, which is not set."
    if not job.traits.generates:
        for key in ("eval.max_new_tokens", "eval.num_beams", "eval.allow_code_execution"):
            yield key, f"It is for generated text, and the task {job.task} generates none."
    if job.eval.hooks:
        from shardrun.trainer.evaluation.hooks import unused_options

        for finding in unused_options(job):
            if not _is_stored(job, "eval.hooks"):
                raise UserError(f"{finding} Remove the option.")


def check_keys(job: Job, resumes: bool) -> None:
    """Raise `UserError` for a key that has no effect, given the job's other keys."""
    _refuse(job, _idle_in_job(job), resumes)


def check_keys_on_data(job: Job, resumes: bool) -> None:
    """Raises `UserError` for a key that has no effect on the data as it was prepared. `job` must be resolved."""
    if job.data.problem == "regression":
        reason = "The labels are read as numbers, unless data.problem says otherwise."
        _refuse(job, [("train.class_weights", reason)], resumes)


def _idle_in_plan(job: Job, plan: Plan) -> Idle:
    for name in ("tf32", "share_prefix"):
        if getattr(job.execution, name) is True and not getattr(plan, name):
            yield f"execution.{name}", plan.reasons[name]
    if job.execution.kernels == "fused" and not plan.fused_kernels:
        yield "execution.kernels", plan.reasons["kernels"]


def check_pins(job: Job, plan: Plan) -> None:
    """Raises `UserError` for an `execution` key that the plan could not follow."""
    _refuse(job, _idle_in_plan(job, plan))
