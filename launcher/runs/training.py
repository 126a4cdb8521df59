"""`shardrun train`: check, plan, launch, and start again on another plan if that one fails."""

from __future__ import annotations

import logging
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardrun.launcher.planning.ladder import as_overrides, choices_with_less_memory, other_backends
from shardrun.launcher.runs.claiming import Claim
from shardrun.launcher.runs.generated_files import launch_command, write_run_files
from shardrun.launcher.runs.idle_keys import check_pins
from shardrun.launcher.runs.preflight import (
    OUTPUT_REMEDY,
    CheckedJob,
    check_disk,
    check_extras,
    check_output,
    check_quota,
    fetch_model,
    preflight,
)
from shardrun.launcher.runs.site import Site
from shardrun.launcher.runs.starting_point import checkpoint_to_resume, start_from
from shardrun.launcher.runs.supervising import supervise
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.run.disk import writing_to
from shardrun.trainer.run.failure import Failure
from shardrun.trainer.run.fallback import remember_fallback
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import Notify, print_note
from shardrun.trainer.run.progress import activity
from shardrun.trainer.run.stopping import StopRequest, stop_arguments
from shardrun.trainer.util.errors import Exit, UserError
from shardrun.trainer.util.text_table import visible
from shardrun.trainer.util.units import parse_duration

if TYPE_CHECKING:
    from shardrun.launcher.hardware.profile import Hardware

_DEBUG_STEPS = 5


def debug_job(job: Job, overrides: Iterable[str], stop_at_step: int | None) -> Job:
    """Return the job for --debug: one process, no data workers, no trackers, no push, and a folder of its own.

    It runs only a few steps, unless the command sets a length.
    """
    single = {"backend": "single", "processes_per_node": 1, "nodes": 1, "offload": "none", "data_workers": 0}
    single |= {"shard_group": 1, "context_parallel": 1}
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
        if job.eval.every == "auto":
            changes["eval.every"] = _DEBUG_STEPS
    return job.updated(changes)


def plan_with_fallback(checked: CheckedJob, hardware: Hardware, trying: dict[str, Any] | None = None) -> Plan:
    """Plan the job with its run's fallback applied, and with the `execution` values in `trying` on top."""
    from shardrun.launcher.planning.planner import plan_workload

    return plan_workload(
        checked.workload.with_fallback().pinned(trying or {}), checked.resolved.spec, hardware
    )


def _can_recover(checked: CheckedJob, hardware: Hardware) -> bool:
    """Return whether the job would fit with `micro_batch_tokens` and `gradient_checkpointing` left `auto`.

    A run overrides those two keys if it does run out of memory, so such a job gets a warning and not a refusal.
    """
    pins = dict.fromkeys(("micro_batch_tokens", "gradient_checkpointing"), "auto")
    return plan_with_fallback(checked, hardware, pins).fits


def next_plan(checked: CheckedJob, hardware: Hardware, failed: Plan, failure: Failure) -> Plan | None:
    """Find a plan that may avoid the failure, and store it as the run's fallback. Returns None if there is none."""
    job, before = checked.job, plan_with_fallback(checked, hardware)
    out_of_memory = failure.kind == "memory"
    cause = "Out of memory." if out_of_memory else failure.message.partition("\n")[0]
    choices = (
        choices_with_less_memory(job, failed, checked.resolved.facts.longest)
        if out_of_memory
        else other_backends(job, failed)
    )
    for values in choices:
        try:
            plan = plan_with_fallback(checked, hardware, values)
            check_extras(job, plan.backend)
        except UserError:
            continue  # Not a layout for this job or this machine.
        if plan.memory.peak < before.memory.peak if out_of_memory else plan.fits:
            remember_fallback(job, values, None if out_of_memory else {failed.backend: cause})
            words = as_overrides({f"execution.{key}": value for key, value in values.items()})
            print(f"{cause} Starting again from the last checkpoint with {words}.", file=sys.stderr)
            return plan_with_fallback(checked, hardware)
    return None


@dataclass(frozen=True)
class Start:
    """A job that is checked and planned, with its folder locked and ready for the ranks."""

    checked: CheckedJob
    site: Site
    hardware: Hardware
    plan: Plan


def launch(start: Start, arguments: Sequence[str], quiet: bool = False) -> Exit:
    """Run the ranks with these arguments, and retry on another plan if that may help. `quiet` ranks only write logs."""
    checked, hardware = start.checked, start.hardware
    job, run = checked.job, RunFolder.of(checked.job)
    plan: Plan | None = start.plan
    while plan:
        write_run_files(run, job, plan)
        command = [*start.site.command(run, plan), *arguments]
        if plan.traits.one_process and type(start.site) is Site and not quiet:
            print(
                f"# One process, so no need for: {visible(shlex.join([*launch_command(run, plan), *arguments]))}"
            )
        failure = supervise(run, command, parse_duration(job.execution.hang_timeout), quiet)
        if failure is None:
            return Exit.DONE if run.read_status()["state"] == "finished" else Exit.STOPPED
        if failure.kind == "refused":
            raise UserError(failure.message)
        plan = next_plan(checked, hardware, run.read_plan() or plan, failure) if failure.can_replan else None
        if plan is None and failure.kind != "memory":
            if not quiet:
                print(f"error: {failure.message}", file=sys.stderr)
            return Exit.FAILED
    raise UserError(
        f"{failure and failure.message}\nNo plan here uses less. Lower data.max_length, use LoRA or "
        "model.quantization=4bit, or give the job more memory."
    )


def _debug(job: Job, plan: Plan, stop_at_step: int | None) -> Exit:
    from shardrun.trainer.engine.rank import run_rank
    from shardrun.trainer.run.logs import logging_to

    run = RunFolder.of(job)
    write_run_files(run, job, plan)
    run.logs.mkdir(exist_ok=True)
    print(f"Debugging in this process, in {run.path}", flush=True)
    verbose = logging.StreamHandler()
    verbose.addFilter(lambda record: record.levelno != logging.INFO)  # Those are on the screen already.
    with logging_to(verbose, logging.FileHandler(run.rank_log(0)), level=logging.DEBUG):
        return run_rank(job, StopRequest(run, stop_at_step), sys.stdout)


@contextmanager
def prepared_start(
    job: Job, site: Site, show_plan: Callable[[Plan], None], restart: bool = False, start: Path | None = None,
    notify: Notify = print_note,
) -> Iterator[Start]:  # fmt: skip
    """Check and plan a job, fetch its model, and lock its folder. A job that cannot work raises `UserError`."""
    run = RunFolder.of(job)
    check_output(job, restart)
    with writing_to(run.path, OUTPUT_REMEDY), Claim(run) as claim:
        with activity("Checking the job"):
            checked = preflight(job, checkpoint_to_resume(run, restart, start), notify=notify)

            from shardrun.launcher.planning.planner import require_fit

            hardware = site.hardware()
            plan = plan_with_fallback(checked, hardware)
        if not plan.fits and not _can_recover(checked, hardware):
            require_fit(plan)
        if plan.nodes > hardware.nodes:
            raise UserError(
                "`train` uses this machine or its Slurm allocation. For more nodes use `shardrun submit`, or "
                "`shardrun plan --out DIR`, which prints the command for each."
            )
        check_extras(job, plan.backend)
        check_pins(job, plan)
        check_disk(job, plan)
        check_quota(checked, plan)
        show_plan(plan)
        fetch_model(checked, plan)
        claim.take(clear=restart)
        if restart:  # The old run's fallback plan was deleted with it.
            plan = plan_with_fallback(checked, hardware)
        run.write_job(checked.job)
        if start:
            start_from(run, start)
        run.stop_file.unlink(missing_ok=True)
        run.update_status(asked_revision=checked.asked_revision, step=run.read_status().get("step", 0))
        run.update_status(total_steps=plan.total_steps, slurm_job_id=None)
        yield Start(checked, site, hardware, plan)


def run_training(
    job: Job,
    site: Site,
    *,
    debug: bool = False,
    stop_at_step: int | None = None,
    restart: bool = False,
    start: Path | None = None,
) -> Exit:
    """Check, plan and run a job to its end, and return the exit status. A job that cannot work raises `UserError`.

    `start` is a checkpoint to resume from. `debug` deletes the folder's run first, so use it with `debug_job`.
    """

    def show_plan(plan: Plan) -> None:
        from shardrun.launcher.planning.planner import print_plan

        print_plan(plan, brief=not debug)

    with prepared_start(job, site, show_plan, restart or debug, start) as ready:
        if debug:
            return _debug(ready.checked.job, ready.plan, stop_at_step)
        return launch(ready, stop_arguments(stop_at_step))
