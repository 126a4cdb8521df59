"""`shardrun train`: check, plan, launch, and start again on a leaner plan if memory runs out."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardrun.launcher.allocated import allocation_to_use, command_for, hardware_at_hand
from shardrun.launcher.claiming import Claim
from shardrun.launcher.leaner import leaner_choices
from shardrun.launcher.preflight import Checked, check_disk, check_extras, fetch_model, preflight
from shardrun.launcher.run_files import write_run_files
from shardrun.launcher.starting_point import checkpoint_to_resume, start_from
from shardrun.launcher.supervising import supervise
from shardrun.trainer.config.errors import Exit, UserError
from shardrun.trainer.config.fallback import remember_fallback, with_fallback
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.config.run_folder import RunFolder
from shardrun.trainer.config.units import parse_duration

if TYPE_CHECKING:
    from shardrun.launcher.hardware.profile import Hardware

_DEBUG_STEPS = 5


def debug_job(job: Job, overrides: Iterable[str], stop_at_step: int | None) -> Job:
    """One process, no worker threads, a folder of its own, and a few steps unless the command gives a length."""
    single = {"backend": "single", "processes_per_node": 1, "nodes": 1, "offload": "none", "data_workers": 0}
    changes: dict[str, Any] = {f"execution.{key}": value for key, value in single.items()}
    changes |= {
        "execution.deepspeed_config": None,
        "output": f"{job.output}-debug",
        "name": f"{job.name}-debug",
    }
    changes |= {"export.hub": None, "report_to": []}
    given = {word.partition("=")[0] for word in overrides}
    if not stop_at_step and not given & {"train.max_steps", "train.epochs"}:
        changes |= {"train.max_steps": min(job.train.max_steps or _DEBUG_STEPS, _DEBUG_STEPS)}
        changes |= {"eval.every": _DEBUG_STEPS} if job.eval.every == "auto" else {}
    return job.updated(changes)


def plan_with_fallback(checked: Checked, hardware: Hardware, trying: dict[str, Any] | None = None) -> Plan:
    from shardrun.launcher.planning import plan_job

    job, reasons = with_fallback(checked.job)
    checked.task.job = job.updated({f"execution.{key}": value for key, value in (trying or {}).items()})
    plan = plan_job(checked.task, hardware, checked.facts)
    return plan.model_copy(update={"reasons": plan.reasons | reasons})


def _can_recover(checked: Checked, hardware: Hardware) -> bool:
    """Whether only such pins are to blame as a run gives up when it does run out of memory. It then just warns."""
    pins = dict.fromkeys(("micro_batch_tokens", "gradient_checkpointing"), "auto")
    return plan_with_fallback(checked, hardware, pins).fits


def leaner_plan(checked: Checked, hardware: Hardware, failed: Plan) -> Plan | None:
    before = plan_with_fallback(checked, hardware)
    for values in leaner_choices(checked.job, failed, checked.facts.longest):
        try:
            plan = plan_with_fallback(checked, hardware, values)
            check_extras(checked.job, plan.backend)
        except UserError:
            continue  # Not a layout for this job or this machine.
        if plan.memory.peak < before.memory.peak:
            remember_fallback(checked.job, values)
            words = " ".join(f"execution.{key}={str(value).lower()}" for key, value in values.items())
            print(f"Out of memory. Starting again from the last checkpoint with {words}.", file=sys.stderr)
            return plan_with_fallback(checked, hardware)
    return None


def _launch(checked: Checked, hardware: Hardware, first_plan: Plan, stop_at_step: int | None) -> Exit:
    job, run = checked.job, RunFolder.of(checked.job)
    plan: Plan | None = first_plan
    while plan:
        write_run_files(run, job, plan)
        command = command_for(run, plan, allocation_to_use())
        command += ["--stop-at-step", str(stop_at_step)] if stop_at_step else []
        failure = supervise(run, command, parse_duration(job.execution.hang_timeout))
        if failure is None:
            return Exit.DONE if run.read_status()["state"] == "finished" else Exit.STOPPED
        if failure.kind == "refused":
            raise UserError(failure.message)
        if failure.kind != "memory":
            print(f"error: {failure.message}", file=sys.stderr)
            return Exit.FAILED
        plan = leaner_plan(checked, hardware, run.read_plan() or plan)
    raise UserError(
        f"{failure and failure.message}\nNo plan here uses less. Lower data.max_length, use LoRA or "
        "model.quantization=4bit, or give the job more memory."
    )


def _debug(job: Job, plan: Plan, stop_at_step: int | None) -> Exit:
    from shardrun.trainer.logs import logging_to
    from shardrun.trainer.rank import run_rank
    from shardrun.trainer.stopping import StopRequest

    run = RunFolder.of(job)
    write_run_files(run, job, plan)
    run.logs.mkdir(exist_ok=True)
    print(f"Debugging in this process, in {run.path}", flush=True)
    verbose = logging.StreamHandler()
    verbose.addFilter(lambda record: record.levelno != logging.INFO)  # Those are on the screen already.
    with logging_to(verbose, logging.FileHandler(run.rank_log(0)), level=logging.DEBUG):
        return run_rank(job, StopRequest(run, stop_at_step), sys.stdout)


def run_training(
    job: Job,
    *,
    debug: bool = False,
    stop_at_step: int | None = None,
    restart: bool = False,
    start: Path | None = None,
) -> Exit:
    """With `debug`, the job should come from `debug_job`: its folder is emptied first."""
    run, restart = RunFolder.of(job), restart or debug
    run.check_is_ours()
    allocation = None if debug else allocation_to_use()
    with Claim(run) as claim:
        checked = preflight(job, checkpoint_to_resume(run, restart, start))

        from shardrun.launcher.planning import print_plan, require_fit

        hardware = hardware_at_hand(allocation)
        plan = plan_with_fallback(checked, hardware)
        if not plan.fits and not _can_recover(checked, hardware):
            require_fit(plan)
        if plan.nodes > hardware.nodes:
            raise UserError(
                "`train` uses this machine or its Slurm allocation. For more nodes use `shardrun submit`, or "
                "`shardrun plan --out DIR`, which prints the command for each."
            )
        check_extras(job, plan.backend)
        check_disk(job, plan)
        print_plan(plan, brief=not debug)
        fetch_model(checked, plan)
        claim.take(clear=restart)
        if restart:  # The old run's fallback went with it.
            plan = plan_with_fallback(checked, hardware)
        run.write_job(checked.job)
        if start:
            start_from(run, start)
        run.stop_file.unlink(missing_ok=True)
        run.update_status(asked_revision=checked.asked_revision, step=run.read_status().get("step", 0))
        run.update_status(total_steps=plan.total_steps, slurm_job_id=None)
        return (
            _debug(checked.job, plan, stop_at_step)
            if debug
            else _launch(checked, hardware, plan, stop_at_step)
        )
