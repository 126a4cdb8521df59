"""Deleting a folder's run, for --restart and --debug. Everything else in the folder stays."""

import re
from collections.abc import Iterator
from pathlib import Path

from shardrun.trainer.checkpoint import retention
from shardrun.trainer.checkpoint.folder import files_by_name, step_folders
from shardrun.trainer.run import ownership
from shardrun.trainer.run.events import read_log
from shardrun.trainer.run.folder import RECORDED_FILES, RunFolder
from shardrun.trainer.util.errors import UserError

# Ranks and libraries keep appending to these files, so they have no checksum and are recognized by name.
_LOG = re.compile(
    r"logs/(rank-\d+\.log|launch\.log|collectives/rank_\d+)|tensorboard/events\.out\.tfevents\.\d+\..+\.\d+\.\d+"
)


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*")) if path.is_dir() and not path.is_symlink()]


def _checkpoint_homes(run: RunFolder) -> list[Path]:
    aside = [path for path in _subfolders(run.checkpoints) if re.fullmatch(retention.ASIDE_FOLDER, path.name)]
    return [*aside, run.checkpoints]


def _evaluations(run: RunFolder) -> list[Path]:
    return [
        path for path in _subfolders(run.evaluations_folder) if "results.json" in run.exported_files(path)
    ]


def _logs(run: RunFolder) -> list[Path]:
    folders = (run.logs, run.collective_trace(0).parent, run.path / "tensorboard")
    paths = (
        path for folder in folders for path in folder.glob("*") if path.is_file() and not path.is_symlink()
    )
    return [path for path in paths if _LOG.fullmatch(path.relative_to(run.path).as_posix())]


def files_of_run(run: RunFolder, restart: bool) -> Iterator[Path]:
    """Yield the files that training in this folder may replace or delete, with or without a restart."""
    yield from (run.path / name for name in RECORDED_FILES)
    yield from (run.status_file, run.metrics_file)
    for home in _checkpoint_homes(run) if restart else [run.checkpoints]:
        yield from (folder / name for folder in step_folders(home).values() for name in files_by_name(folder))
    for folder in (run.final, run.starting_model, *(_evaluations(run) if restart else ())):
        yield from (folder / name for name in run.exported_files(folder))
    if restart:
        yield from _logs(run)


def _is_as_written(run: RunFolder, file: Path) -> bool:
    """Return whether the status or the events, which have no checksum, hold only what shardrun writes there."""
    try:
        return bool(run.read_status()) if file == run.status_file else not read_log(file).is_edited
    except UserError:
        return False


def clear_run(run: RunFolder) -> None:
    """Delete the files that the folder's run wrote, unless they were changed since. `exports/` is kept."""
    if not run.holds_a_run():
        return
    for folder in (run.final, run.starting_model, *_evaluations(run)):
        ownership.remove_folder(folder, run.exported_files(folder))
    retention.remove_leftovers(run)
    for home in _checkpoint_homes(run):
        for folder in step_folders(home).values():
            retention.remove(folder)
        ownership.remove_if_empty(home)
    for log in _logs(run):
        log.unlink()
    ownership.remove_if_empty(
        run.collective_trace(0).parent, run.path / "tensorboard", run.evaluations_folder
    )
    # The record stays, so that what is left is still known as a run's if this is interrupted.
    run.remove(*RECORDED_FILES)
    for file in (run.metrics_file, run.status_file):
        if _is_as_written(run, file) and not file.is_symlink():
            file.unlink(missing_ok=True)
        else:
            ownership.set_aside(run.path, [file.name])
