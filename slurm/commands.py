"""Calling Slurm's commands."""

import shutil
import subprocess
from collections.abc import Mapping

from shardrun.trainer.util.errors import UserError

_TIMEOUT_SECONDS = 120


class SlurmError(UserError):
    """A Slurm command is missing, timed out or failed."""


def call(*command: str, environment: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run a Slurm command with its output captured. Raises `SlurmError` with Slurm's message if it fails."""
    if shutil.which(command[0]) is None:
        raise SlurmError(f"{command[0]} is not on PATH. Run this on a Slurm cluster's login node.")
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            env=environment,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(
            f"{command[0]} got no answer from Slurm in {_TIMEOUT_SECONDS} s. Try again."
        ) from None
    if done.returncode:
        said = [
            line.removeprefix(f"{command[0]}: ").removeprefix("error: ") for line in done.stderr.splitlines()
        ]
        raise SlurmError(f"{command[0]}: {'; '.join(said) or done.stdout.strip()}")
    return done


def output(*command: str) -> str:
    return call(*command).stdout
