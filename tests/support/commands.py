"""The command line, in this process. `train` does all that the launcher does, but forks its rank as `runs` does."""

import os
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

from shardrun.launcher.cli import app
from shardrun.launcher.runs import training
from shardrun.trainer.run.failure import read_failure
from shardrun.trainer.util.errors import UserError
from support.runs import finish, start


class Outcome(NamedTuple):
    status: int
    text: str
    """All that the command printed, and its error."""


def _supervise_forked(run, command, hang_seconds, quiet):
    stop_at = int(command[-1]) if "--stop-at-step" in command else None
    finish(start(run.read_job(), stop_at=stop_at, scored="--score-at-stop" in command))
    return read_failure(run)


def command(*words):
    """Any exception but a `UserError` would be a traceback for the user, and reaches the test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "supervise", _supervise_forked)
        result = CliRunner().invoke(app, list(map(str, words)))
    if isinstance(result.exception, UserError):
        return Outcome(2, f"{result.output}error: {result.exception}")
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return Outcome(result.exit_code, result.output)


def succeeds(*words):
    status, text = command(*words)
    assert status == (3 if "--stop-at-step" in words else 0), text
    return text


def refusal(*words):
    status, text = command(*words)
    assert status == 2, text
    return text


def contents(folder):
    """The bytes of every file under a folder, by its relative path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_bit(file, position=-1, bit=0):
    """Damages a file as a disk would, leaving its size and modification time."""
    status, data = file.stat(), bytearray(file.read_bytes())
    data[position] ^= 1 << bit
    file.write_bytes(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
