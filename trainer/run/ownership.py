"""The record of what shardrun wrote. It deletes or replaces only those files, and only while they are unchanged.

| a file that is           | when its folder is cleared | when shardrun needs its name |
|--------------------------|----------------------------|------------------------------|
| recorded and unchanged   | is deleted                 | is replaced                  |
| recorded, but changed    | moves to `kept/`           | moves to `kept/`             |
| not recorded             | stays                      | moves to `kept/`             |

A changed file moves because it would pass for a part of whatever is written next. A README cannot, so it stays.
A record that is lost or damaged only makes shardrun keep more.
"""

import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from shardrun.trainer.run.checksums import file_checksum, is_sealed, map_files, sealed
from shardrun.trainer.run.files import (
    discard,
    discard_abandoned_drafts,
    draft_path,
    make_durable,
    read_json,
    sync,
    write_json,
)
from shardrun.trainer.util.errors import UserError

RECORD_FILE = ".shardrun.json"
README = "README.md"
_SECOND_README = "README.shardrun.md"
# A larger file is taken to be unchanged while its size and modification time are, so that deleting reads little.
_ALWAYS_READ_BYTES = 2**24

Notify = Callable[[str], None]


def print_note(text: str) -> None:
    print(text, file=sys.stderr)


class Written(BaseModel):
    """A file as shardrun left it."""

    size: int
    mtime_ns: int
    checksum: str | None = None
    """If this is None, the file counts as unchanged while its size and modification time are."""

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(size=status.st_size, mtime_ns=status.st_mtime_ns, checksum=file_checksum(path))

    def matches(self, path: Path) -> bool:
        """Return whether `path` is this file, unchanged. A symbolic link never is."""
        try:
            status = path.lstat()
            if not stat.S_ISREG(status.st_mode) or status.st_size != self.size:
                return False
            if status.st_mtime_ns == self.mtime_ns and (self.size > _ALWAYS_READ_BYTES or not self.checksum):
                return True
            return self.checksum is not None and file_checksum(path) == self.checksum
        except OSError:
            return False


Files = Mapping[str, Written | None]
"""Files by their path within a folder. None marks one that shardrun wrote, but cannot show to be unchanged."""


class Record(BaseModel):
    """What shardrun wrote in one folder."""

    files: dict[str, Written | None] = {}
    base_model: dict[str, str] = {}
    """This and the fields below are, for an export, the `RunIdentity` of its run."""
    objective_inputs: dict[str, str] = {}
    tokenizer: dict[str, str] = {}
    data_fingerprint: str = ""
    encoder_version: int = 0
    sources_checksum: str = ""


def read_record(file: Path) -> Record | None:
    """Read a record. Returns None if it is missing or damaged."""
    with suppress(UserError, ValidationError):
        if is_sealed(values := read_json(file)):
            record = Record.model_validate(values)
            return record if all(map(is_inside, record.files)) else None
    return None


def write_record(file: Path, record: Record) -> None:
    write_json(file, sealed(record.model_dump()))


def is_inside(name: str) -> bool:
    """Return whether a recorded name stays within its folder. Records also arrive with downloaded models."""
    return bool(name) and not Path(name).is_absolute() and ".." not in Path(name).parts


def is_present(path: Path) -> bool:
    """Like `Path.exists`, but true of a symbolic link that leads nowhere too."""
    return path.is_symlink() or path.exists()


def unused_folder(parent: Path, name: str, for_names: Iterable[str]) -> Path:
    """Returns the first of `parent/name`, `parent/name-2` and so on that holds none of `for_names`."""
    names = list(for_names)
    folders = (parent / (name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(
        folder
        for folder in folders
        if not is_present(folder)
        or (folder.is_dir() and not any(is_present(folder / each) for each in names))
    )


def set_aside(folder: Path, names: Iterable[str], notify: Notify = print_note) -> None:
    """Move those of the names that exist into `folder/kept`, and tell the user."""
    present = [name for name in dict.fromkeys(names) if is_present(folder / name)]
    if not present:
        return
    kept = unused_folder(folder, "kept", present)
    for name in present:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(kept / name)
    notify(
        f"note: Moved to {kept}, as shardrun deletes only what it wrote and is unchanged: {', '.join(present)}."
    )


def unchanged(folder: Path, files: Files) -> list[str]:
    """Return the names of the recorded files that are as shardrun left them, in the record's order."""
    found = map_files(lambda name: (written := files[name]) and written.matches(folder / name), files)
    return [name for name, same in zip(files, found, strict=True) if same]


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def remove_recorded(folder: Path, files: Files, notify: Notify = print_note) -> None:
    """Delete the recorded files that are unchanged, in the record's order, and set the changed ones aside."""
    own = set(unchanged(folder, files))
    set_aside(folder, (name for name in files if name not in own and name != README), notify)
    for name in files:
        if name in own:
            (folder / name).unlink()
            remove_if_empty(*(folder / parent for parent in Path(name).parents[:-1]))


def make_way(folder: Path, new: Mapping[str, Written], notify: Notify = print_note) -> None:
    """Moves each existing file that a `new` file would overwrite to `kept/`, unless their contents are the same."""
    set_aside(folder, (name for name, written in new.items() if not written.matches(folder / name)), notify)


def move_in(draft: Path, folder: Path, names: Iterable[str]) -> None:
    """Rename these files of a draft into `folder`, in order. Call `make_way` first."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)


def _replace_contents(draft: Path, folder: Path, record: Record, old: Files, notify: Notify) -> None:
    """Replaces a folder's recorded files with a draft's, and leaves its other files alone.

    The old files go before the first new one comes, so a kill leaves an incomplete folder and never a mixed one.
    """
    new = {name: written for name, written in record.files.items() if written}
    same = {name for name in old if old[name] is None and name in new and new[name].matches(folder / name)}
    remove_recorded(folder, {name: old[name] for name in old if name not in same}, notify)
    if README in new and is_present(folder / README) and not new[README].matches(folder / README):
        (draft / README).rename(draft / _SECOND_README)
        new[_SECOND_README] = new.pop(README)
        notify(f"note: {folder / README} may hold your edits, so it stays. The new one is {_SECOND_README}.")
    make_way(folder, new, notify)
    write_record(folder / RECORD_FILE, record.model_copy(update={"files": new}))
    move_in(draft, folder, new)


@contextmanager
def replacing_recorded(
    folder: Path, old: Files, identity: Mapping[str, Any] = {}, notify: Notify = print_note
) -> Iterator[Path]:
    """Yield an empty draft folder. What the block writes there takes the place of the `old` files in `folder`.

    If the block raises, `folder` stays as it was. The user's files never pass through the draft, so a kill cannot
    lose them. A symbolic link is written through. The caller must be the folder's only writer. `identity` holds
    the other fields of the folder's `Record`.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists may be a mount point, or stand in one that cannot be written to.
    beside, within = folder, folder / "new"
    for place in (beside, within):
        discard_abandoned_drafts(place)
    draft = draft_path(within if folder.exists() else beside)
    try:
        draft.mkdir()
        yield draft
        paths = sorted(path for path in draft.rglob("*") if path.is_file())
        map_files(make_durable, paths)
        names = (str(path.relative_to(draft)) for path in paths)
        files = dict(zip(names, map_files(Written.of, paths), strict=True))
        record = Record(files=dict(files), **identity)
        if folder.exists():
            _replace_contents(draft, folder, record, old, notify)
        else:
            write_record(draft / RECORD_FILE, record)
            draft.rename(folder)
        sync(folder)
    finally:
        discard(draft)


def remove_folder(folder: Path, files: Files, notify: Notify = print_note) -> None:
    """Remove what `replacing_recorded` wrote, and then the folder itself if nothing else is in it."""
    discard_abandoned_drafts(folder)
    discard_abandoned_drafts(folder / "new")
    remove_recorded(folder, files, notify)
    if read_record(folder / RECORD_FILE):
        (folder / RECORD_FILE).unlink()
    remove_if_empty(folder)
