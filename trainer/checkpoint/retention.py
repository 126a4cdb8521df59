"""Publishes, deletes and moves checkpoints. Files that the user has put into a checkpoint's folder stay there."""

import shutil
import time
from pathlib import Path

from shardrun.trainer.checkpoint.folder import (
    STATE_FILE,
    STEP_FOLDER,
    Best,
    CheckpointState,
    files_by_name,
    read_state,
    step_folders,
)
from shardrun.trainer.run import ownership
from shardrun.trainer.run.files import discard_drafts, draft_path, sync
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import Notify, Written, print_note
from shardrun.trainer.util.errors import UserError

ASIDE_FOLDER = r"(superseded|damaged)-\d{8}-\d{6}(-\d+)?"
"""The names of the folders that `move_aside` makes."""


def recorded_files(folder: Path, state: CheckpointState) -> dict[str, Written]:
    """Returns the files of a checkpoint whose state has just been read, with `state.json` last."""
    return state.files | {STATE_FILE: Written.of(folder / STATE_FILE)}


def publish_checkpoint(draft: Path, folder: Path, notify: Notify = print_note) -> None:
    """Renames a complete draft to `folder`. If that folder exists, the files are moved in beside the user's."""
    sync(draft)
    if folder.is_dir() and not folder.is_symlink():
        files = recorded_files(draft, read_state(draft))
        ownership.make_way(folder, files, notify)
        ownership.move_in(draft, folder, files)
        sync(folder)
    else:
        ownership.set_aside(folder.parent, [folder.name], notify)
        draft.rename(folder)
    sync(folder.parent)


def move_aside(folders: list[Path], reason: str) -> Path:
    """Moves checkpoints to a new `superseded-*` or `damaged-*` folder, where no resume looks, and returns it."""
    name = time.strftime(f"{reason}-%Y%m%d-%H%M%S")
    aside = ownership.unused_folder(folders[0].parent, name, (folder.name for folder in folders))
    aside.mkdir(exist_ok=True)
    for folder in reversed(folders):
        names = files_by_name(folder)
        if folder.is_symlink() or len(names) == len(list(folder.iterdir())):
            folder.rename(aside / folder.name)
        else:
            ownership.move_in(folder, aside / folder.name, names)
    return aside


def remove(folder: Path, notify: Notify = print_note) -> None:
    """Deletes a checkpoint's unchanged files. Any other file with the name of a checkpoint's file moves to `kept/`."""
    if folder.is_symlink():  # The files behind it are another run's, or the user's own copy.
        ownership.set_aside(folder.parent, [folder.name], notify)
        return
    try:
        files = recorded_files(folder, read_state(folder))
    except UserError:
        ownership.set_aside(folder, files_by_name(folder), notify)
        return
    present = {path.name for path in folder.iterdir()}
    if present <= files.keys() and present == set(ownership.unchanged(folder, files)):
        # It is hidden first, so that a kill halfway leaves no part to be resumed from.
        shutil.rmtree(folder.rename(draft_path(folder)))
    else:
        ownership.remove_recorded(folder, dict.fromkeys(files_by_name(folder)) | files, notify)


def remove_leftovers(run: RunFolder) -> None:
    """Deletes the hidden folders that an interrupted save or deletion left behind."""
    discard_drafts(run.checkpoints, STEP_FOLDER)


def rotate(run: RunFolder, keep: int, best: Best | None, notify: Notify = print_note) -> None:
    """Deletes all checkpoints but the newest `keep` and the best."""
    for step, folder in list(step_folders(run.checkpoints).items())[:-keep]:
        if best is None or step != best.step:
            remove(folder, notify)
