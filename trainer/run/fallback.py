"""The `execution` values that a run fell back to, kept in fallback.json for its later starts.

A run falls back after it runs out of memory, or when a backend's gathered weights turn out to be damaged.
"""

from typing import Any

from pydantic import BaseModel, ValidationError

from shardrun.trainer.config.job import Execution, Job
from shardrun.trainer.run.files import damaged_file, read_json
from shardrun.trainer.run.folder import RunFolder


class _Fallback(BaseModel):
    """The fields of fallback.json that are applied to a job."""

    instead: Execution = Execution()
    failed_backends: dict[str, str] = {}


def _remembered(job: Job) -> dict[str, Any]:
    file = RunFolder.of(job).fallback_file
    saved = read_json(file)
    try:
        _Fallback.model_validate(saved)
    except ValidationError as error:
        raise damaged_file(file, f"{error.errors()[0]['loc'][-1]} has a wrong value") from None
    asked = job.execution.model_dump(exclude_defaults=True)
    # If the user has changed `execution` since, their values replace the fallback.
    empty = {"asked": asked, "instead": {}, "failed_backends": {}}
    return empty | saved if saved.get("asked") == asked else empty


def failed_backends(job: Job) -> dict[str, str]:
    """Return the backends that failed their check in this run, each with what the check found."""
    return _remembered(job)["failed_backends"]


def with_fallback(job: Job) -> tuple[Job, dict[str, str]]:
    """Return the job with its run's fallback values pinned, and a reason for each of those keys."""
    saved = _remembered(job)
    values = saved["instead"]
    reasons = dict.fromkeys(
        values, "The run ran out of memory without this; delete fallback.json to try again."
    )
    if findings := " ".join(saved["failed_backends"].values()):
        reasons |= dict.fromkeys(("backend", "offload"), f"{findings} Delete fallback.json to try again.")
    return job.updated({f"execution.{key}": value for key, value in values.items()}), reasons


def remember_fallback(job: Job, values: dict[str, Any], failed: dict[str, str] | None = None) -> None:
    """Adds `values` and the `failed` backends to fallback.json. `job` must not have the fallback applied."""
    saved = _remembered(job)
    saved["instead"] |= values
    saved["failed_backends"] |= failed or {}
    run = RunFolder.of(job)
    run.write_json(run.fallback_file.name, saved)
