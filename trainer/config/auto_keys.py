"""The keys that a job may leave open, and that a run then keeps as they were settled when it began.

`tasks.settle` fills those of `data` in from the data. A checkpoint's job has the result, or lacks the key if its run
began before the key existed.
"""

from collections.abc import Mapping
from typing import Any

from shardrun.trainer.config.data import Data
from shardrun.trainer.config.job import Job

OPEN_KEYS = ("problem", "stratify", "word_split", "source_language", "target_language")


def is_open(job: Job, key: str) -> bool:
    return getattr(job.data, key) == Data.model_fields[key].default


def as_begun(job: Job, begun: Mapping[str, Any]) -> Job:
    """The job with its open keys as its run had them. `begun` is the job in a checkpoint or in `final/`."""
    before_the_keys = {"problem": "single-label", "stratify": False} if job.traits.problems else {}
    values = before_the_keys | begun.get("data", {}) if begun.get("task") == job.task else {}
    changes = {f"data.{key}": values[key] for key in OPEN_KEYS if key in values and is_open(job, key)}
    if "model" in begun and begun["model"].get("legacy", True):
        changes["model.legacy"] = True
    return job.updated(changes)
