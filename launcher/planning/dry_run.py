"""`shardrun plan`: planning a job that may have no data yet."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from shardrun.launcher.hardware.profile import Hardware
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import JobSource, Overrides, load_job
from shardrun.trainer.config.model_files import ModelFiles, tokenizer_files
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.planning.lengths import assumed_sequences
from shardrun.trainer.resolving.starting_model import starting_files
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError

if TYPE_CHECKING:
    from shardrun.trainer.model.spec import ModelSpec
    from shardrun.trainer.planning.workload import Workload

NO_DATA = "/replace/with/your/data"
"""The placeholder for `data.train` in a job that is planned without data."""


def load_job_for_plan(file: JobSource, overrides: Overrides, model: str | None, data: str | None) -> Job:
    """Load a job as `load_job` does, but with `NO_DATA` standing in for a missing `data.train`."""
    try:
        return load_job(file, overrides, model=model, data=data)
    except UserError as error:
        if "data.train is missing" not in str(error):
            raise
    return load_job(file, overrides, model=model, data=NO_DATA)


def why_no_data(job: Job, files: ModelFiles) -> str | None:
    if job.data.train[0].path == NO_DATA:
        return "No data is given"
    if not tokenizer_files(files.tokenizer_folder):
        return "The model has no tokenizer to read the data with"
    return None


def workload_without_data(job: Job, why: str) -> tuple[Workload, ModelSpec]:
    """Return the job's workload and model spec, with an assumed example length. The plan reports `why`."""
    from shardrun.trainer.planning.lengths import example_lengths
    from shardrun.trainer.resolving.job import workload_of
    from shardrun.trainer.resolving.second_model import find_second_model
    from shardrun.trainer.resolving.spec import model_spec

    spec, count = model_spec(job), assumed_sequences(job)
    workload = workload_of(job, spec, find_second_model(job), None)
    rows = (
        "every example is taken to have" if count == 1 else f"every row is taken to be {count} sequences of"
    )
    note = f"{why}, so {rows} {example_lengths(job, workload.shape, None).longest // count:,} tokens."
    return replace(workload, reasons={"longest_example": note}), spec


def plan_only(job: Job, hardware: Hardware, read_data: bool = True) -> Plan:
    """Plan a job without starting it or loading weights. With `read_data`, its data is tokenized if possible."""
    files = starting_files(job, RunFolder.of(job))
    unread = why_no_data(job, files) if read_data else "The data was not read"

    from shardrun.launcher.planning.planner import plan_workload, with_merge_notice
    from shardrun.trainer.resolving.job import resolve

    if unread:
        return plan_workload(*workload_without_data(job, unread), hardware)
    resolved = resolve(job, files=files)
    return plan_workload(with_merge_notice(resolved.workload(), resolved.spec), resolved.spec, hardware)
