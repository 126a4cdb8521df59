"""Atomic writes of files and folders: a reader sees the old version or the new one, never a partial one.

Each is written as a draft under a hidden name beside its destination, and renamed once it is complete.
"""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardrun.trainer.util.errors import UserError


def draft_path(path: Path) -> Path:
    """A hidden name beside `path` that no other writer has."""
    return path.with_name(f".{path.name}.partial-{os.urandom(4).hex()}")


def discard(draft: Path) -> None:
    """Deletes a draft file or folder, if it is there. One that cannot be deleted is only a waste of space."""
    shutil.rmtree(draft, ignore_errors=True)
    with suppress(OSError):
        draft.unlink()


def discard_abandoned_drafts(path: Path) -> None:
    """Deletes the drafts of `path` that killed writers left. The caller must be its only writer."""
    discard_drafts(path.parent, re.escape(path.name))


def discard_drafts(folder: Path, name_pattern: str) -> None:
    """Deletes the folder's drafts of every name that a regular expression matches, and drafts of those drafts."""
    for path in folder.glob(".*.partial*"):
        if re.fullmatch(rf"\.+{name_pattern}(\.partial(-[0-9a-f]{{8}})?)+", path.name):
            discard(path)


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def sync(path: Path) -> None:
    """Waits until a file's contents, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def make_durable(file: Path) -> None:
    """Syncs a file in a draft folder, and gives it the umask's mode, since safetensors creates its files as private."""
    with suppress(OSError):  # Some network file systems have no modes.
        file.chmod(file.parent.stat().st_mode & 0o666)
    sync(file)


def publish(draft: Path, path: Path) -> None:
    """Rename a complete draft to `path`, replacing whatever is there."""
    old = draft_path(path)
    if draft.is_dir() and path.is_dir():  # A rename replaces a file, but not a folder with files in it.
        path.rename(old)
    draft.replace(path)
    discard(old)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft path, which then replaces `path`. If the block raises or makes nothing, `path` is untouched."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_path(path)
    try:
        yield draft
        if draft.exists():
            publish(draft, path)
    finally:
        discard(draft)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def to_json(values: Any, indent: int | None = None) -> str:
    """Serializes to strict JSON, in which NaN and the infinities become null."""
    finite = json.loads(json.dumps(values), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent, ensure_ascii=False)


def write_json(path: Path, values: Any) -> None:
    write_text(path, to_json(values, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object that shardrun wrote. A missing file reads as an empty one."""
    try:
        values = json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Restore it or delete it.") from None
    except (ValueError, RecursionError) as error:
        raise damaged_file(path, str(error)) from None
    if not isinstance(values, dict):
        raise damaged_file(path, "it does not hold a JSON object")
    return values


def damaged_file(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is damaged ({cause}). Restore it or delete it.")
