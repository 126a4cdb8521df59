"""The leaner plan that a run went on with after it ran out of memory, kept for its later starts."""

from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.run_folder import RunFolder, read_json, write_json


def _remembered(job: Job) -> dict[str, Any]:
    saved = read_json(RunFolder.of(job).fallback_file)
    # Whoever changes `execution` has taken the matter in hand.
    return saved["instead"] if saved.get("asked") == job.execution.model_dump(exclude_defaults=True) else {}


def with_fallback(job: Job) -> tuple[Job, dict[str, str]]:
    """The job with the remembered keys pinned, and a reason for each."""
    values = _remembered(job)
    reason = "The run ran out of memory without this; delete fallback.json to try again."
    return job.updated({f"execution.{key}": value for key, value in values.items()}), dict.fromkeys(
        values, reason
    )


def remember_fallback(job: Job, values: dict[str, Any]) -> None:
    """`job` is the user's own, without the fallback."""
    asked = job.execution.model_dump(exclude_defaults=True)
    write_json(RunFolder.of(job).fallback_file, {"asked": asked, "instead": _remembered(job) | values})
