"""The disk cache that ranks and later runs share. An entry is used only while it matches its checksums."""

import hashlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardrun.trainer.run.checksums import file_checksum, is_sealed, map_files, sealed
from shardrun.trainer.run.file_lock import FileLock
from shardrun.trainer.run.files import discard, draft_path, publish, write_text
from shardrun.trainer.util.errors import UserError

_ALWAYS_HASHED_BYTES = 2**20
_CHECKSUMS = "checksums.json"


def cache_root() -> Path:
    return Path(os.environ.get("SHARDRUN_CACHE") or "~/.cache/shardrun").expanduser()


def digest(value: Any) -> str:
    """Return the SHA-256 of a value's JSON form, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _note_path(key: Any) -> Path:
    return cache_root() / "notes" / f"{digest(key)[:32]}.json"


def read_sealed(file: Path) -> dict[str, Any]:
    """Read one of the cache's JSON files. A missing or damaged one reads as empty."""
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return values if is_sealed(values) else {}


def recall(key: Any) -> Any:
    """Return the value that `remember` cached under `key`, or None."""
    return read_sealed(_note_path(key)).get("value")


def remember(key: Any, value: Any) -> None:
    """Cache a small JSON value that is costly to compute. A failed write is ignored, since it costs only time."""
    with suppress(OSError):
        write_text(_note_path(key), json.dumps(sealed({"value": value})))


def _content_key(path: Path, kind: str) -> list[Any] | None:
    """Returns the cache key for a large file's hash. Any write changes it, but renaming the file's folder does not."""
    status = path.stat()
    key = [kind, path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return key if status.st_size > _ALWAYS_HASHED_BYTES else None


def _hashed_once(path: Path, kind: str, compute: Callable[[Path], str]) -> str:
    key = _content_key(path, kind)
    if key and (known := recall(key)):
        return known
    found = compute(path)
    if key:
        remember(key, found)
    return found


def _sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def file_digest(path: Path) -> str:
    """Returns the SHA-256 of a file's contents. For a large file, it is cached until the file is modified."""
    return _hashed_once(path, "sha256", _sha256)


def remembered_checksum(path: Path) -> str:
    """Returns a file's `file_checksum`. For a large file, it is cached until the file is modified."""
    return _hashed_once(path, "xxh3", file_checksum)


def _is_intact(folder: Path, read_large: bool = True) -> bool:
    """Check each file of an entry against its checksum. Clusters purge scratch files one by one.

    Without `read_large`, a large file passes only if its checksum is remembered.
    """

    def found(path: Path) -> str | None:
        key = None if read_large else _content_key(path, "xxh3")
        return recall(key) if key else remembered_checksum(path)

    files = read_sealed(folder / _CHECKSUMS).get("files")
    try:
        return files is not None and all(found(folder / name) == wanted for name, wanted in files.items())
    except OSError:
        return False


def drafts_of(folder: Path) -> list[Path]:
    """Returns the drafts of an entry that interrupted writers left behind, the newest first."""
    drafts = (path for path in folder.parent.glob(f".{folder.name}.partial-*") if path.is_dir())
    return sorted(drafts, key=lambda path: path.stat().st_mtime, reverse=True)


def entry_lock(folder: Path) -> FileLock:
    """The lock of whichever process writes or deletes an entry."""
    return FileLock(folder.with_suffix(".lock"))


def _fill(folder: Path, write: Callable[[Path], None]) -> None:
    if (folder / _CHECKSUMS).exists():
        print(f"note: The prepared data in {folder} is damaged, so it is prepared again.", file=sys.stderr)
    draft, earlier = draft_path(folder), drafts_of(folder)
    for older in earlier[1:]:
        discard(older)
    if earlier:
        earlier[0].rename(draft)
    draft.mkdir(exist_ok=True)
    try:
        write(draft)
    except UserError:
        discard(draft)
        raise
    paths = [path for path in draft.rglob("*") if path.is_file() and path.name != _CHECKSUMS]
    names = (str(path.relative_to(draft)) for path in paths)
    files = dict(zip(names, map_files(remembered_checksum, paths), strict=True))
    (draft / _CHECKSUMS).write_text(json.dumps(sealed({"files": files})))
    # Where a lock does not reach across nodes, another writer may have finished meanwhile.
    if _is_intact(folder):
        discard(draft)
    else:
        publish(draft, folder)


def users_folder(folder: Path) -> Path:
    """Returns the folder in which `note_use` records the users of an entry."""
    return folder.with_suffix(".users")


def note_use(folder: Path, run: str) -> None:
    """Record that this process uses an entry for the run in the folder `run`, so that pruning spares it meanwhile."""
    user = {"run": run, "host": socket.gethostname(), "pid": os.getpid(), "since": time.time()}
    with suppress(OSError):  # A cache that cannot be written cannot be pruned either.
        write_text(
            users_folder(folder) / f"{digest([run, user['host']])[:32]}.json", json.dumps(sealed(user))
        )


def cached_folder(key: Any, write: Callable[[Path], None], run: str) -> Path:
    """Return the cache's folder for `key`, calling `write` to fill it if it is missing or damaged.

    When several processes ask at once, one writes or reads the large files, and the others wait. `write` gets a
    folder that is empty, or holds what an interrupted call left. `run` is the folder of the run that asks.
    """
    folder = cache_root() / "data" / digest(key)[:32]
    note_use(folder, run)
    if _is_intact(folder, read_large=False):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with entry_lock(folder):
            if not _is_intact(folder):
                _fill(folder, write)
    except OSError as error:
        if not _is_intact(folder):
            raise UserError(
                f"Cannot write prepared data under {cache_root()}: {error.strerror}. "
                "Set SHARDRUN_CACHE to a folder that is writable and has room."
            ) from None
    return folder
