"""The commands, as functions."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardrun.trainer.config.job_file import JobSource, Overrides


def train(
    job: JobSource = None,
    overrides: Overrides = (),
    *,
    model: str | None = None,
    data: str | None = None,
    debug: bool = False,
    stop_at_step: int | None = None,
    restart: bool = False,
    checkpoint: str | Path | None = None,
) -> dict[str, Any]:
    """`shardrun train`. Returns the status of the run, which has finished or been stopped.

    `job` is a file or its keys, and `overrides` are `key=value` words or a mapping of dotted keys.
    A job that cannot work raises `UserError`, and a run that fails raises `RuntimeError`.
    """
    from shardrun.launcher.training import debug_job, run_training
    from shardrun.trainer.config.errors import Exit
    from shardrun.trainer.config.job_file import load_job

    loaded = load_job(job, overrides, model=model, data=data)
    if debug:
        loaded = debug_job(loaded, overrides, stop_at_step)
    start = Path(checkpoint) if checkpoint else None
    outcome = run_training(loaded, debug=debug, stop_at_step=stop_at_step, restart=restart, start=start)
    result = status(loaded.output)
    if outcome == Exit.FAILED:
        raise RuntimeError(result["error"])
    return result


def plan(
    job: JobSource = None,
    overrides: Overrides = (),
    *,
    model: str | None = None,
    data: str | None = None,
    hardware: str | None = None,
) -> dict[str, Any]:
    """What `shardrun plan --json` prints. A job that does not fit has `fits` false."""
    from shardrun.launcher.hardware import detect_hardware, load_hardware
    from shardrun.launcher.plan_only import load_job_for_plan, plan_only

    loaded = load_job_for_plan(job, overrides, model, data)
    return plan_only(loaded, load_hardware(hardware) if hardware else detect_hardware()).model_dump(
        mode="json"
    )


def data(
    job: JobSource = None,
    overrides: Overrides = (),
    *,
    model: str | None = None,
    data: str | None = None,
    rows: int = 3,
) -> dict[str, Any]:
    """What `shardrun data --json` prints."""
    from shardrun.launcher.data_inspection import inspect_data
    from shardrun.trainer.config.job_file import load_job

    return inspect_data(load_job(job, overrides, model=model, data=data), rows)


def status(run: str | Path) -> dict[str, Any]:
    """What `shardrun status --json` prints."""
    from shardrun.launcher.watching import current_status
    from shardrun.trainer.config.run_folder import RunFolder

    return current_status(RunFolder.open(run))
