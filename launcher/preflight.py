"""All that can be checked before a weight is loaded. Cheap checks come first."""

from __future__ import annotations

import shutil
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from shardrun.launcher.user_configs import pins_from_deepspeed_config
from shardrun.trainer.checkpoint import folder as checkpoints
from shardrun.trainer.config.errors import UserError, missing_extra
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.config.run_folder import RunFolder
from shardrun.trainer.config.units import format_size
from shardrun.trainer.evaluation.timing import check_best

if TYPE_CHECKING:
    from shardrun.trainer.data.examples import DataFacts, PreparedData
    from shardrun.trainer.tasks.base import Task

_STATE_BYTES = {"adamw": 8, "adamw-8bit": 2, "adafactor": 0, "sgd": 0}


@dataclass(frozen=True)
class Checked:
    job: Job
    """With the model's commit in `model.revision`."""
    asked_revision: str | None
    task: Task
    data: PreparedData
    facts: DataFacts


def check_extras(job: Job, backend: str) -> None:
    needs: list[tuple[str, str, str]] = [(name, name, f"report_to: {name}") for name in job.report_to]
    if backend.startswith("zero"):
        needs.append(("deepspeed", "deepspeed", f"The backend {backend}"))
    if job.model.quantization != "none":
        needs.append(("bitsandbytes", "quantization", "model.quantization"))
    if job.train.optimizer == "adamw-8bit":
        needs.append(("bitsandbytes", "quantization", "train.optimizer=adamw-8bit"))
    for package, extra, needed_for in needs:
        if find_spec(package) is None:
            raise missing_extra(package, extra, needed_for)


def _with_recorded_revision(job: Job, state: checkpoints.State) -> Job:
    """A branch may have moved since the run began, and the run must not move with it."""
    earlier = state.job["model"]
    asked_before = RunFolder.of(job).read_status().get("asked_revision")
    if job.model.name == earlier["name"] and job.model.revision in (None, asked_before):
        return job.updated({"model.revision": earlier["revision"]})
    return job


def preflight(job: Job, resume_from: Path | None) -> Checked:
    """Checks the job, the model and the data, and that they are those of the checkpoint. Prepares the data."""
    RunFolder.of(job).check_is_ours()
    check_extras(job, pins_from_deepspeed_config(job).execution.backend)
    if job.eval.hooks:
        from shardrun.trainer.evaluation.hooks import check_hooks

        check_hooks(job)
    if job.export.hub:
        from shardrun.trainer.checkpoint.hub import check_push

        check_push(job.export.hub)
    asked_revision = job.model.revision
    state = checkpoints.read_state(resume_from) if resume_from else None
    if resume_from and state:
        job = _with_recorded_revision(job, state)
        # A tag and its commit cannot be compared yet.
        checkpoints.check_same_job(
            resume_from, state, job.updated({"model.revision": state.job["model"]["revision"]})
        )

    from shardrun.trainer.data.facts import data_facts
    from shardrun.trainer.data.order import total_steps
    from shardrun.trainer.data.prepare import prepare_data
    from shardrun.trainer.tasks import load_task

    task = load_task(job)
    task.job = job = job.updated({"model.revision": task.files.job_revision})
    data = prepare_data(job, task.encoding())
    task.configure(data.label_names)
    check_best(job, task.score_names, data.eval is not None)
    facts = data_facts(job, data)
    if resume_from and state:
        checkpoints.check_same_job(resume_from, state, job)
        checkpoints.check_same_data(
            resume_from, state, data.fingerprint, total_steps(job, facts.examples_per_epoch)
        )
    for notice in data.notices:
        print(f"note: {notice}", file=sys.stderr)
    return Checked(job, asked_revision, task, data, facts)


def bytes_to_write(job: Job, plan: Plan) -> int:
    """At the fullest moment: the kept checkpoints, the best one, the one being written, and `final/`."""
    counts, every = plan.parameters, job.checkpoint.every
    checkpoint = counts.trainable * (4 + _STATE_BYTES[job.train.optimizer])
    kept = job.checkpoint.keep + 1
    if isinstance(every, int) and plan.total_steps:
        kept = min(kept, -(-plan.total_steps // every))
    weight_bytes = 4 if plan.precision == "fp32" else 2
    final = counts.trainable * 4 if job.lora and not job.export.merge else counts.total * weight_bytes
    return checkpoint * (kept + bool(job.eval.best)) + final


def _free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def check_disk(job: Job, plan: Plan) -> None:
    run = RunFolder.of(job)
    reused = sum(file.stat().st_size for file in run.checkpoints.glob("step-*/*"))
    needed, free = bytes_to_write(job, plan) - reused, _free_bytes(run.path)
    if needed > free:
        raise UserError(
            f"This run will write {format_size(needed)} to {run.path}, which has {format_size(free)} free. "
            "Free some space, set `output` to a larger disk, or lower checkpoint.keep."
        )


def fetch_model(checked: Checked, plan: Plan) -> None:
    """Once, here, rather than on each rank."""
    from shardrun.trainer.model.files import fetch_weights, has_weights

    files = checked.task.files
    needed, free = 2 * plan.parameters.total, _free_bytes(files.folder)
    if files.revision and not has_weights(files.folder) and needed > free:
        raise UserError(
            f"Downloading {files.name} takes {format_size(needed)} or more, and the Hub's cache has "
            f"{format_size(free)} free. Free some space, or set HF_HOME to a larger disk."
        )
    fetch_weights(files)
