"""A run folder's two locks, one for the launcher and one for the ranks. Each ends with its process."""

from typing import Literal

from shardrun.trainer.run.file_lock import FileLock
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError

Holder = Literal["launcher", "ranks"]

# Long enough for the ranks of a killed launcher to notice and leave.
_PATIENCE_SECONDS = 3


def take_lock(run: RunFolder, holder: Holder) -> FileLock:
    """Take one of the run's locks and return it, or raise `UserError` if a live run holds it."""
    lock = FileLock(run.path / f".{holder}.lock")
    try:
        acquired = lock.acquire(_PATIENCE_SECONDS)
    except OSError as error:
        raise UserError(
            f"Cannot write to output {run.path}: {error.strerror}. Set another `output`."
        ) from None
    if not acquired:
        raise UserError(
            f"{run.path} is in use by a run that is still going. "
            "End it with `shardrun stop`, or set another `output`."
        )
    return lock


def is_locked(run: RunFolder, holder: Holder) -> bool:
    try:
        return FileLock(run.path / f".{holder}.lock").is_held()
    except OSError:  # Another user's lock cannot be tested, so the status file has to be trusted.
        return True
