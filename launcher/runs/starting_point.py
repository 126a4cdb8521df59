"""Making a run folder start where the user asked: afresh, or from a checkpoint of their choice."""

import shutil
import sys
from pathlib import Path

from shardrun.trainer.checkpoint import folder as checkpoints
from shardrun.trainer.checkpoint import retention
from shardrun.trainer.checkpoint.integrity import verify
from shardrun.trainer.run import ownership
from shardrun.trainer.run.events import read_log
from shardrun.trainer.run.files import discard, draft_path, link_or_copy, replacing
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError


def checkpoint_to_resume(run: RunFolder, restart: bool, start: Path | None) -> Path | None:
    """Return the checkpoint to resume from: `start` (--from) if given, else the newest, or None with `restart`."""
    if start is None:
        return None if restart else checkpoints.latest_checkpoint(run)
    start = start.absolute()
    if restart and start.resolve().is_relative_to(run.path.resolve()):
        raise UserError(f"--restart would delete {start}. To go back to that checkpoint, pass --from alone.")
    if checkpoints.saved_steps(run) and not restart and start.parent.resolve() != run.checkpoints.resolve():
        raise UserError(
            f"{run.path} has checkpoints of its own. Drop --from to resume from them, "
            "set another `output`, or add --restart to delete them."
        )
    verify(start)  # The ranks would fall back on an earlier one, which is not what was asked for.
    return start


def _copy_checkpoint(run: RunFolder, source: Path, step: int) -> None:
    folder = checkpoints.checkpoint_path(run, step)
    draft = draft_path(folder)
    try:
        draft.mkdir(parents=True)
        for name in checkpoints.files_by_name(source):
            link_or_copy(source / name, draft / name)
        retention.publish_checkpoint(draft, folder)
    finally:
        discard(draft)


def _copy_events(run: RunFolder, source: Path) -> None:
    with replacing(run.metrics_file) as draft:
        shutil.copyfile(source, draft)
        if read_log(run.metrics_file).is_edited:
            ownership.set_aside(run.path, [run.metrics_file.name])


def home_of(checkpoint: Path) -> RunFolder:
    """Return the run folder that contains a checkpoint, assuming that the checkpoint was not moved."""
    return RunFolder(checkpoint.absolute().parent.parent)


def _copy_starting_model(run: RunFolder, home: RunFolder) -> None:
    folder = run.starting_model
    if not (names := list(home.exported_files(home.starting_model))):
        ownership.remove_folder(folder, run.exported_files(folder))
        return
    with ownership.replacing_recorded(folder, run.exported_files(folder)) as draft:
        for name in names:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(home.starting_model / name, draft / name)


def start_from(run: RunFolder, start: Path) -> None:
    """Make `start` the run's newest checkpoint.

    If it is the run's own, later checkpoints are moved aside. If it is another run's, it is copied in, with
    that run's events, best checkpoint and starting adapter.
    """
    state, home = checkpoints.read_state(start), home_of(start)
    own = start.parent.resolve() == run.checkpoints.resolve()
    if own and (later := [step for step in checkpoints.saved_steps(run) if step > state.step]):
        aside = retention.move_aside([checkpoints.checkpoint_path(run, step) for step in later], "superseded")
        print(f"note: The checkpoints after step {state.step} were moved to {aside}.", file=sys.stderr)
    if not own:
        if home.path.resolve() != run.path.resolve():
            _copy_starting_model(run, home)
        if home.metrics_file.exists():
            _copy_events(run, home.metrics_file)
        if state.best and state.best.step != state.step and state.best.step in checkpoints.saved_steps(home):
            _copy_checkpoint(run, checkpoints.checkpoint_path(home, state.best.step), state.best.step)
        _copy_checkpoint(run, start, state.step)
