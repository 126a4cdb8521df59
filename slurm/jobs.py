"""Submitting, looking up and cancelling Slurm jobs."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardrun.slurm.commands import SlurmError, call, output

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SUSPENDED", "RESV_DEL_HOLD")
_RUNNING = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING", "STOPPED")
_EXPLANATIONS = {
    "Resources": "the nodes that it needs are busy",
    "Priority": "other jobs are ahead of it",
    "BeginTime": "its start time has not come, as just after a requeue",
    "Dependency": "it waits for another job",
    "JobHeldUser": "it is held; `scontrol release` frees it",
    "JobHeldAdmin": "an administrator holds it",
    "PartitionDown": "the partition is down",
    "PartitionTimeLimit": "it asks for more time than the partition allows, and will never start",
    "ReqNodeNotAvail": "nodes that it needs are down or reserved; a shorter slurm.time may help",
    "QOS": "a limit of its QOS holds it back",
    "Assoc": "a limit of its account holds it back",
}


class JobState(NamedTuple):
    """A job's state as Slurm names it, such as PENDING, with Slurm's reason."""

    state: str
    reason: str = ""
    start: str = ""
    """When it started, or when Slurm expects it to."""

    @property
    def waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def alive(self) -> bool:
        return self.waiting or self.state in _RUNNING

    @property
    def why_waiting(self) -> str:
        """Slurm's reason for the wait, with an explanation and the expected start where they are known."""
        reason = self.reason if self.reason not in ("", "None") else self.state.capitalize()
        meaning = next((text for start, text in _EXPLANATIONS.items() if reason.startswith(start)), None)
        expected = f"; expected to start at {self.start}" if self.start[:1].isdigit() else ""
        return reason + (f" ({meaning})" if meaning else "") + expected


def _environment_for(options: Collection[str]) -> dict[str, str]:
    """Returns the environment for `sbatch`, without the variables that would interfere with the script.

    `SBATCH_*` would override the script's options, and an enclosing job's `SLURM_*` would leak into the new job.
    """
    renamed = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}
    overriding = {"SBATCH_" + renamed.get(option, option.upper().replace("-", "_")) for option in options}
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_ACCOUNT")
    return {
        name: value
        for name, value in os.environ.items()
        if name not in overriding and (name in kept or not name.startswith(("SLURM_", "SLURMD_")))
    }


def check_script(script: Path, options: Collection[str]) -> None:
    """Have Slurm validate the script without queueing it. Raises `SlurmError` with Slurm's reason."""
    call("sbatch", "--test-only", str(script), environment=_environment_for(options))


def submit_script(script: Path, options: Collection[str], *arguments: str) -> str:
    """Queue the script and return its job id. `options` names the `#SBATCH` options that it sets."""
    done = call("sbatch", "--parsable", str(script), *arguments, environment=_environment_for(options))
    return done.stdout.split()[-1].partition(";")[0]


def job_state(job_id: str) -> JobState | None:
    """Look a job up, or return None if Slurm has forgotten it. Raises `SlurmError` if Slurm cannot be reached."""
    try:
        shown = output("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "-o", "%T|%r|%S")
    except SlurmError as error:
        if "Invalid job id" not in str(error):
            raise
        shown = ""
    if lines := shown.splitlines():
        return JobState(*lines[0].split("|")[:3])
    with suppress(SlurmError):  # Not every cluster has job accounting.
        for line in output("sacct", "-nPX", f"--jobs={job_id}", "--format=State").splitlines()[-1:]:
            return JobState(line.split()[0])
    return None


def cancel_job(job_id: str) -> None:
    call("scancel", job_id)
