"""The `data` keys that a job may leave at `auto`. A new run resolves them from its rows, and a resume keeps them."""

from collections.abc import Mapping
from typing import Any

from shardrun.trainer.config.data import Data
from shardrun.trainer.config.job import Job

AUTO_KEYS = ("problem", "stratify", "word_split", "source_language", "target_language")


def is_auto(job: Job, key: str) -> bool:
    return getattr(job.data, key) == Data.model_fields[key].default


def with_stored_values(job: Job, stored: Mapping[str, Any]) -> Job:
    """Fills each `auto` key with the value that it has in `stored`, the `data` section of a stored run's job."""
    return job.updated(
        {f"data.{key}": stored[key] for key in AUTO_KEYS if key in stored and is_auto(job, key)}
    )
