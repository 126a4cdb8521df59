"""Planning a job: measuring its model, choosing a layout, and advising when none fits."""

from __future__ import annotations

import copy
import shutil
import sys
from functools import cache
from typing import TYPE_CHECKING

from shardrun.launcher.advice import advise
from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.plan_display import brief_plan, full_plan, refusal
from shardrun.launcher.planner import Workload, make_plan
from shardrun.launcher.user_configs import pins_from_deepspeed_config
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.examples import DataFacts
from shardrun.trainer.fit.measuring import measure_model
from shardrun.trainer.fit.shape import ModelShape

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Task


def workload_of(task: Task, facts: DataFacts | None) -> Workload:
    return Workload(pins_from_deepspeed_config(task.job), measure_model(task), facts)


def plan_workload(task: Task, work: Workload, hardware: Hardware) -> Plan:
    @cache
    def with_adapters() -> ModelShape:
        twin = copy.copy(task)
        twin.job = task.job.updated({"lora": True})
        return measure_model(twin)

    plan = make_plan(work, hardware)
    return plan if plan.fits else plan.model_copy(update={"advice": advise(work, hardware, with_adapters)})


def plan_job(task: Task, hardware: Hardware, facts: DataFacts | None) -> Plan:
    """A job that does not fit gets a plan too, with `fits` false and advice."""
    return plan_workload(task, workload_of(task, facts), hardware)


def require_fit(plan: Plan) -> None:
    if not plan.fits:
        raise UserError(refusal(plan))


def print_plan(plan: Plan, brief: bool = False) -> None:
    if brief:
        print(brief_plan(plan), file=sys.stderr)
    else:
        print(full_plan(plan, shutil.get_terminal_size((110, 24)).columns))
