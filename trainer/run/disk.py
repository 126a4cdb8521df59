"""Recognizes errors from the file system, such as a full disk, so that they are reported without a traceback."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardrun.trainer.run.files import discard, draft_path
from shardrun.trainer.util.errors import UserError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REFUSED = (
    errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE, errno.ENOTDIR, errno.EISDIR, errno.EEXIST,
    errno.ELOOP, errno.ENAMETOOLONG,
)  # fmt: skip
_PROBE_BYTES = 2**16


def disk_problem(error: BaseException) -> str | None:
    """Describe the error if a file system caused it, as a full or read-only one does. Otherwise return None."""
    # safetensors and tokenizers write from Rust, and give the error's number only in their message.
    from_rust = re.search(r"\(os error (\d+)\)", str(error))
    number = error.errno if isinstance(error, OSError) and error.errno else from_rust and int(from_rust[1])
    if number in _NO_ROOM:
        return f"the disk is full ({os.strerror(number)})"
    return os.strerror(number) if number in _REFUSED else None


def refused_path(error: BaseException, otherwise: Path) -> Path:
    """Returns the file that the error names. If it names none, or only a hidden draft, returns `otherwise`."""
    file = getattr(error, "filename", None)
    return Path(file) if isinstance(file, str | Path) and ".partial-" not in str(file) else otherwise


@contextmanager
def writing_to(path: Path, remedy: str) -> Iterator[None]:
    """Turn a file system's refusal within the block into a `UserError` that names `path` and ends with `remedy`."""
    try:
        yield
    except Exception as error:  # Libraries wrap a full disk in error types of their own.
        if isinstance(error, UserError) or (problem := disk_problem(error)) is None:
            raise
        raise UserError(f"Cannot write {refused_path(error, path)}: {problem}. {remedy}") from None


def write_problem(folder: Path) -> str | None:
    """Try to write a small file in the folder. Returns why that fails, or None if it works."""
    probe = draft_path(folder / "probe")
    try:
        probe.write_bytes(os.urandom(_PROBE_BYTES))
    except OSError as error:
        return disk_problem(error) or error.strerror
    finally:
        discard(probe)
    return None


def free_bytes(path: Path) -> int:
    """Returns the free space on the disk of `path`, which need not exist yet."""
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free
