"""The tasks. Each module exports its `base.Task` as `TASK`, and has a row in `config.traits.TASKS`."""

from dataclasses import replace
from importlib import import_module

from shardrun.trainer.config.job import Job
from shardrun.trainer.tasks.base import Task


def load_task(job: Job) -> Task:
    module = job.traits.problems.get(job.data.problem, job.traits.module)
    task = import_module(f"{__name__}.{module}").TASK
    return replace(task, **task.by_rows.get(job.objective.traits.rows, {}))
