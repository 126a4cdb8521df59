"""The cache on disk that ranks and later runs share. An entry is complete or invisible."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardrun.trainer.config.errors import UserError

_ALWAYS_HASHED_BYTES = 2**20
_SIZES = "sizes.json"


def cache_root() -> Path:
    return Path(os.environ.get("SHARDRUN_CACHE") or "~/.cache/shardrun").expanduser()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _note_path(key: Any) -> Path:
    return cache_root() / "notes" / f"{digest(key)[:32]}.json"


def recall(key: Any) -> Any:
    try:
        return json.loads(_note_path(key).read_text())
    except (OSError, ValueError):
        return None


def remember(key: Any, value: Any) -> None:
    """A small fact that is costly to find. Losing it costs only time."""
    path = _note_path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_suffix(f".{uuid.uuid4().hex}")
        temporary.write_text(json.dumps(value))
        temporary.replace(path)


def file_digest(path: Path) -> str:
    """Of the contents. A large file is read again only once it has been written to."""
    status = path.stat()
    key = ["file", path, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    large = status.st_size > _ALWAYS_HASHED_BYTES
    if large and (known := recall(key)):
        return known
    with path.open("rb") as stream:
        found = hashlib.file_digest(stream, "sha256").hexdigest()
    if large:
        remember(key, found)
    return found


def _is_whole(folder: Path) -> bool:
    """Clusters purge old scratch files one by one, so the folder's being there is not enough."""
    try:
        sizes = json.loads((folder / _SIZES).read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def cached_folder(key: Any, write: Callable[[Path], None]) -> Path:
    """The folder that `write` fills. Of the processes that ask at once, one writes and the others wait."""
    folder = cache_root() / "data" / digest(key)[:32]
    if _is_whole(folder):
        return folder
    draft = folder.with_suffix(f".draft-{uuid.uuid4().hex}")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if _is_whole(folder):
                return folder
            for abandoned in folder.parent.glob(f"{folder.name}.draft-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            draft.mkdir()
            write(draft)
            files = [path for path in draft.rglob("*") if path.is_file()]
            sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
            (draft / _SIZES).write_text(json.dumps(sizes))
            # Where a lock does not reach across nodes, another may have finished meanwhile.
            if not _is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
    except OSError as error:
        if not _is_whole(folder):
            raise UserError(
                f"Cannot write prepared data under {cache_root()}: {error.strerror}. "
                "Set SHARDRUN_CACHE to a folder that is writable and has room."
            ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder
