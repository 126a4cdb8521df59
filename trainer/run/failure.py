"""The record of why a start of a run failed. Whichever rank fails first writes it, and the others just exit."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError

_RESERVE_BYTES = 2**15


class Failure(BaseModel):
    """The cause of a failed start, as the launcher reads it."""

    kind: Literal["refused", "memory", "backend", "error"]
    """`refused` is a `UserError`, `memory` is out of memory, `backend` a `BackendError`, and `error` any other."""
    message: str

    @property
    def can_replan(self) -> bool:
        """Whether another plan for the same job may avoid it."""
        return self.kind in ("memory", "backend")


def _file(run: RunFolder) -> Path:
    return run.path / ".failure"


def _reserve(run: RunFolder) -> Path:
    """Returns the file that reserves disk space, so that a failure can be reported even if the disk is full."""
    return run.path / ".reserve"


def unwritable(path: Path, problem: str) -> Failure:
    """The failure of a run that cannot write `path`, for the cause that `disk.disk_problem` gave."""
    message = (
        f"Cannot write {path}: {problem}. The checkpoints are intact: "
        "free some space or repair the disk, then run the same command to resume."
    )
    return Failure(kind="error", message=message)


def has_failed(run: RunFolder) -> bool:
    return _file(run).exists()


def clear_failure(run: RunFolder) -> None:
    """Deletes the last start's failure, and reserves the disk space to report a new one."""
    _file(run).unlink(missing_ok=True)
    with suppress(OSError):
        _reserve(run).write_bytes(os.urandom(_RESERVE_BYTES))


def release_reserve(run: RunFolder) -> None:
    with suppress(OSError):
        _reserve(run).unlink()


def read_failure(run: RunFolder) -> Failure | None:
    try:
        return Failure.model_validate_json(_file(run).read_bytes())
    except (OSError, ValidationError):
        return None


def report_failure(run: RunFolder, failure: Failure) -> bool:
    """Record the failure and mark the run as failed. Returns False if another process has already reported one.

    Write errors are ignored, so that a full disk does not hide the failure itself.
    """
    release_reserve(run)
    try:
        with _file(run).open("x", encoding="utf-8") as file:
            file.write(failure.model_dump_json())
    except FileExistsError:
        return False
    except OSError:
        return True
    with suppress(OSError, UserError):
        run.update_status(state="failed", error=failure.message)
        run.record("error", kind=failure.kind, message=failure.message)
    return True
