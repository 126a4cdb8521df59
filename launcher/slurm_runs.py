"""A submitted run from outside: what Slurm says of it, and how it is stopped."""

import os
from pathlib import Path
from typing import Any

from shardrun.slurm.commands import SlurmError
from shardrun.slurm.jobs import JobState, cancel_job, job_state
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.run_folder import RunFolder

_LOG_LINES_SHOWN = 10


def slurm_log(run: RunFolder) -> Path:
    return run.logs / "slurm.log"


def _stop_marker(run: RunFolder) -> Path:
    """The stop file does not say who wants the stop, and after this one there must be no requeue."""
    return run.path / ".stopped-job"


def stop_was_asked(run: RunFolder, job_id: str) -> bool:
    return _stop_marker(run).exists() and _stop_marker(run).read_text() == job_id


def _ended_unreported(run: RunFolder, job_id: str, job: JobState | None) -> str:
    log = slurm_log(run)
    tail = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:] if log.exists() else []
    how = f"ended as {job.state}" if job else "is gone"
    where = f"The end of {log}:" if tail else "It wrote no log: can its nodes write to the run's folder?"
    return "\n".join(
        [f"Slurm job {job_id} {how} before the run did. Submit it again to resume. {where}", *tail]
    )


def with_slurm_state(run: RunFolder, status: dict[str, Any]) -> dict[str, Any]:
    """Between two starts the ranks write `stopped`, so only Slurm knows whether a run goes on."""
    job_id, state = status["slurm_job_id"], status["state"]
    if state == "finished":
        return status
    try:
        job = job_state(job_id)
    except SlurmError as error:
        return status | {"slurm_state": None, "reason": f"Slurm could not be asked: {error}"}
    status = status | {"slurm_state": job.state if job else None}
    if job and job.waiting:
        return status | {"state": "queued", "error": None, "reason": job.why_waiting}
    if job and job.alive:
        return status | {"state": "running"}
    # The job may have ended since the file was read.
    status |= run.read_status()
    if job and job.state == "CANCELLED" and status["state"] != "finished":
        return status | {"state": "stopped", "error": None, "reason": "cancelled"}
    if status["state"] in ("queued", "running"):
        return status | {"state": "failed", "error": _ended_unreported(run, job_id, job)}
    return status


def refuse_if_submitted(run: RunFolder) -> None:
    """Unless the job that has the run is the one that asks."""
    status = run.read_status()
    job_id = status.get("slurm_job_id")
    if job_id and job_id != os.environ.get("SLURM_JOB_ID"):
        status = with_slurm_state(run, status)
        if status.get("slurm_state") and status["state"] in ("queued", "running"):
            raise UserError(
                f"{run.path} is already {status['state']} as Slurm job {job_id}. "
                "End it with `shardrun stop`, or set another `output`."
            )


def stop_job(run: RunFolder, job_id: str) -> None:
    """A running job saves first. A waiting one has nothing to save."""
    _stop_marker(run).write_text(job_id)
    job = job_state(job_id)
    if job and job.waiting:
        cancel_job(job_id)
        run.update_status(state="stopped", stage=None)
    elif job and job.alive:
        run.stop_file.touch()
