"""Planning a job: measuring its model, choosing a layout, and advising when none fits."""

import shutil
import sys
from dataclasses import replace
from functools import cache, partial

from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.planning.advice import advise
from shardrun.launcher.planning.display import brief_plan, full_plan, refusal
from shardrun.launcher.planning.search import make_plan
from shardrun.launcher.planning.user_configs import pins_from_deepspeed_config
from shardrun.trainer.config.job import Lora
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.export.serving import merge_notice
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.planning.memory.measuring import measure_model
from shardrun.trainer.planning.workload import Workload
from shardrun.trainer.util.errors import UserError


def with_own_deepspeed(workload: Workload) -> Workload:
    """Pin the `execution` keys that the user's DeepSpeed file decides, if the job has such a file."""
    return replace(workload, job=pins_from_deepspeed_config(workload.job))


def with_merge_notice(workload: Workload, spec: ModelSpec) -> Workload:
    """Add a warning if servers cannot load the job's adapter unmerged. `spec` must already have its label names."""
    notice = merge_notice(workload.job, spec)
    return replace(workload, warnings=[notice]) if notice else workload


def plan_workload(workload: Workload, spec: ModelSpec, hardware: Hardware) -> Plan:
    """Return the fastest plan that fits. A job that does not fit gets a plan too, with `fits` false and advice."""
    workload = with_own_deepspeed(workload)
    with_adapters = cache(
        lambda: replace(measure_model(replace(spec, lora=Lora())), second=workload.shape.second)
    )
    return make_plan(workload, hardware, partial(advise, workload, hardware, with_adapters))


def require_fit(plan: Plan) -> None:
    if not plan.fits:
        raise UserError(refusal(plan))


def print_plan(plan: Plan, brief: bool = False) -> None:
    """Print the full plan to stdout or, with `brief`, its summary to stderr."""
    if brief:
        print(brief_plan(plan), file=sys.stderr)
    else:
        print(full_plan(plan, shutil.get_terminal_size((110, 24)).columns))
