"""Who is using a run folder. The locks are the system's, so they end with their process."""

from typing import Literal

from filelock import BaseFileLock, FileLock, Timeout

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.run_folder import RunFolder

Holder = Literal["launcher", "ranks"]

# Long enough for the ranks of a killed launcher to notice and leave.
_PATIENCE_SECONDS = 3


def take_lock(run: RunFolder, holder: Holder) -> BaseFileLock:
    lock = FileLock(run.path / f".{holder}.lock", thread_local=False)
    try:
        lock.acquire(timeout=_PATIENCE_SECONDS)
    except Timeout:
        raise UserError(
            f"{run.path} is in use by a run that is still going. "
            "End it with `shardrun stop`, or set another `output`."
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot write to output {run.path}: {error.strerror}. Set another `output`."
        ) from None
    return lock


def is_locked(run: RunFolder, holder: Holder) -> bool:
    file = run.path / f".{holder}.lock"
    try:
        if file.exists():
            with FileLock(file, timeout=0.05):
                pass
    except Timeout:
        return True
    except OSError:  # Someone else's folder: all we can do is believe its status.
        return True
    return False
