"""One file for each task, named after it, with the task's class as `TASK`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardrun.trainer.config.job import Job
    from shardrun.trainer.tasks.base import Task


def load_task(job: Job) -> Task:
    """Reads the model's config, and neither weights nor data."""
    from shardrun.trainer.model.files import find_model

    files = find_model(job.model)
    return import_module(f"{__name__}.{job.task.replace('-', '_')}").TASK(job, files)
