"""A run that was submitted to Slurm: its state according to Slurm, and how to stop it."""

import os
from pathlib import Path
from typing import Any

from shardrun.slurm.commands import SlurmError
from shardrun.slurm.jobs import JobState, cancel_job, job_state
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError

_LOG_LINES_SHOWN = 10


def slurm_log(run: RunFolder) -> Path:
    return run.logs / "slurm.log"


def _stop_marker(run: RunFolder) -> Path:
    """Return the file that marks a stop as the user's, after which the job must not requeue itself.

    The stop file cannot tell, because the batch script creates it at the time limit too.
    """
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
    """Return the status corrected by the Slurm job's state.

    The ranks write `stopped` before a requeue too, so only Slurm knows whether the run goes on.
    """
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
    """Raise `UserError` if the run is queued or running as a Slurm job other than this process's own."""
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
    """Stop a Slurm job for good: a running one is asked to save first, and a waiting one is cancelled."""
    _stop_marker(run).write_text(job_id)
    job = job_state(job_id)
    if job and job.waiting:
        cancel_job(job_id)
        run.update_status(state="stopped", stage=None)
    elif job and job.alive:
        run.stop_file.touch()
