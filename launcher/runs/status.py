"""`shardrun status`, `logs` and `stop`: reading a run's state from another process, and asking it to stop."""

import math
import sys
import time
from typing import Any

from shardrun.launcher.runs.submitted import slurm_log, stop_job, with_slurm_state
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.locks import is_locked
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.text_table import visible
from shardrun.trainer.util.units import format_duration, format_size

Status = dict[str, Any]

_POLL_SECONDS = 0.5
_SLURM_POLL_SECONDS = 2  # Each poll is a request to the cluster's controller.
LIVE = ("queued", "running")


def current_status(run: RunFolder) -> Status:
    """Return the status file's contents, corrected by the run's locks and by Slurm in case the run has died."""
    alive = is_locked(run, "launcher") or is_locked(run, "ranks")
    status = {"state": "stopped", "step": 0, "total_steps": None, "backend": None, "world_size": None}
    status["output"] = str(run.path)
    status |= run.read_status()
    if status.get("slurm_job_id"):
        checked = with_slurm_state(run, status)
        # Ranks that were started by hand after the job hold the lock, and Slurm knows nothing of them.
        return status if alive and status["state"] == "running" and checked["state"] != "queued" else checked
    if status["state"] == "running" and not alive:
        error = "Its processes are gone: they were killed, or the machine went down. Run it again to resume."
        status |= {"state": "failed", "error": error}
    return status


def describe_status(run: RunFolder, status: Status) -> str:
    stage = f" ({status['stage']})" if status["state"] == "running" and status.get("stage") else ""
    lines = [
        f"{run.path.name}: {status['state']}{stage}, step {status['step']} of {status['total_steps'] or '?'}"
    ]
    if status.get("slurm_job_id"):
        reason = f": {status['reason']}" if "reason" in status else ""
        lines.append(f"  Slurm job {status['slurm_job_id']}{reason}")
    if status["backend"] and (ranks := status["world_size"]):
        lines.append(f"  {status['backend']} on {ranks} rank{'s' if ranks > 1 else ''}")
    events = run.events()
    if recent := [event for event in events if event["event"] == "step"][-20:]:
        seconds = sum(event["seconds"] for event in recent)
        loss = "not finite" if recent[-1]["loss"] is None else f"{recent[-1]['loss']:.4f}"
        speed = sum(event["tokens"] for event in recent) / (seconds or math.inf)
        memory = format_size(recent[-1].get("peak_memory") or 0)
        line = f"  loss {loss}, {speed:,.0f} tokens/s, memory {memory}"
        if status["state"] == "running" and status["total_steps"]:
            left = (status["total_steps"] - status["step"]) * seconds / len(recent)
            line += f", {format_duration(left)} left"
        lines.append(line)
    if event := next((event for event in reversed(events) if event["event"] == "eval"), None):
        hidden = ("event", "step", "time", "examples")
        scores = (
            f"{name} {value:.4g}" for name, value in event.items() if name not in hidden and value is not None
        )
        lines.append(f"  eval at step {event['step']}: {', '.join(scores)}")
    if status.get("warning"):
        lines.append(f"warning: {status['warning']}")
    if status["state"] == "failed" and status.get("error"):
        lines.append(f"error: {status['error']}")
    return visible("\n".join(lines))


def pause_between_polls(slurm_job_id: str | None) -> None:
    time.sleep(_SLURM_POLL_SECONDS if slurm_job_id else _POLL_SECONDS)


def print_log(run: RunFolder, rank: int, follow: bool) -> None:
    """Print a rank's log, or Slurm's if the ranks never started. With `follow`, go on until the run ends."""
    file, position, said = run.rank_log(rank), 0, None
    while True:
        status = current_status(run)
        live = follow and status["state"] in LIVE
        if status["state"] == "queued" and status.get("reason") != said:
            said = status.get("reason")
            print(f"Slurm job {status['slurm_job_id']} is waiting: {said}", file=sys.stderr)
        if not (live or rank or file.exists()) and slurm_log(run).exists():
            file = slurm_log(run)  # The job did not get as far as its ranks.
        if file.exists():
            with file.open("rb") as log:
                log.seek(position)
                sys.stdout.buffer.write(log.read())
                position = log.tell()
            sys.stdout.flush()
        elif not (live or said):
            raise UserError(f"{file} does not exist: rank {rank} has not started. See `shardrun status`.")
        if not live:
            return
        pause_between_polls(status.get("slurm_job_id"))


def stop_run(run: RunFolder, wait: bool) -> Status:
    """Ask the run to save and stop, and return its status. With `wait`, return only once it has ended."""
    status = current_status(run)
    if status["state"] == "running":
        run.stop_file.touch()
    asked_in = None
    while status["state"] in LIVE:
        # A job that was just requeueing itself must then be taken out of the queue.
        if status.get("slurm_job_id") and status["state"] != asked_in:
            stop_job(run, status["slurm_job_id"])
            asked_in = status["state"]
        elif wait:
            pause_between_polls(status.get("slurm_job_id"))
        else:
            break
        status = current_status(run)
    return status
