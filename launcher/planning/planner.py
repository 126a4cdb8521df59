"""Planning a job: measuring its model, choosing a layout, and advising when none fits."""

import shutil
import sys
from dataclasses import replace
from functools import cache

from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.planning.advice import advise
from shardrun.launcher.planning.display import brief_plan, full_plan, refusal
from shardrun.launcher.planning.search import make_plan
from shardrun.launcher.planning.user_configs import pins_from_deepspeed_config
from shardrun.trainer.config.job import Job, Lora
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.examples import DataFacts
from shardrun.trainer.export.serving import merge_notice
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.planning.memory.measuring import measure_model
from shardrun.trainer.planning.workload import Workload
from shardrun.trainer.run.fallback import with_fallback
from shardrun.trainer.tasks.second_model import find_second_model
from shardrun.trainer.util.errors import UserError


def workload_of(job: Job, spec: ModelSpec, facts: DataFacts | None) -> Workload:
    """Measure the model, which takes about a second, and bundle its sizes with the job and the data's facts."""
    second = find_second_model(job)
    return Workload(spec.as_held(job), measure_model(spec, second.spec if second else None), facts)


def with_own_deepspeed(workload: Workload) -> Workload:
    """Return the workload with the keys pinned that the user's DeepSpeed file decides, if there is one."""
    return replace(workload, job=pins_from_deepspeed_config(workload.job))


def with_run_fallback(workload: Workload) -> Workload:
    """Return the workload with the keys pinned that its run fell back to after a failure."""
    job, reasons = with_fallback(workload.job)
    return replace(workload, job=job, reasons=reasons)


def with_merge_notice(plan: Plan, workload: Workload, spec: ModelSpec) -> Plan:
    """Return the plan with a warning, if servers will not take the job's adapter. That needs the job's data."""
    notice = merge_notice(workload.job, spec) if workload.facts else None
    return plan.model_copy(update={"warnings": [*plan.warnings, notice]}) if notice else plan


def plan_workload(workload: Workload, spec: ModelSpec, hardware: Hardware) -> Plan:
    """Return the fastest plan that fits. A job that does not fit gets a plan too, with `fits` false and advice."""
    workload = with_own_deepspeed(workload)
    plan = with_merge_notice(make_plan(workload, hardware), workload, spec)
    if plan.fits:
        return plan
    with_adapters = cache(
        lambda: replace(measure_model(replace(spec, lora=Lora())), second=workload.shape.second)
    )
    return plan.model_copy(update={"advice": advise(workload, hardware, with_adapters)})


def require_fit(plan: Plan) -> None:
    """Raise `UserError`, with the plan's advice, if the plan does not fit."""
    if not plan.fits:
        raise UserError(refusal(plan))


def print_plan(plan: Plan, brief: bool = False) -> None:
    """Print the full plan to stdout or, with `brief`, its summary to stderr."""
    if brief:
        print(brief_plan(plan), file=sys.stderr)
    else:
        print(full_plan(plan, shutil.get_terminal_size((110, 24)).columns))
