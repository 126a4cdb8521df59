"""Making a run folder start where the user asked: afresh, or from a checkpoint of their choice."""

import os
import shutil
import sys
import time
from pathlib import Path

from shardrun.trainer.checkpoint import folder as checkpoints
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.run_folder import RunFolder


def checkpoint_to_resume(run: RunFolder, restart: bool, start: Path | None) -> Path | None:
    if start is None:
        return None if restart else checkpoints.latest_checkpoint(run)
    start = start.absolute()
    if restart and start.resolve().is_relative_to(run.path.resolve()):
        raise UserError(f"--restart would delete {start}. To go back to that checkpoint, pass --from alone.")
    latest = checkpoints.latest_checkpoint(run)
    if latest and not restart and start.parent.resolve() != run.checkpoints.resolve():
        raise UserError(
            f"{run.path} has checkpoints of its own. Drop --from to resume from them, "
            "set another `output`, or add --restart to delete them."
        )
    return start


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _bring_in(run: RunFolder, source: Path, step: int) -> None:
    target = checkpoints.checkpoint_path(run, step)
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(source, partial, copy_function=_link_or_copy)
    partial.rename(target)


def start_from(run: RunFolder, start: Path) -> None:
    """Makes `start` the run's newest checkpoint."""
    state, home = checkpoints.read_state(start), RunFolder(start.absolute().parent.parent)
    own = start.parent.resolve() == run.checkpoints.resolve()
    if own and (later := [step for step in checkpoints.saved_steps(run) if step > state.step]):
        aside = run.checkpoints / time.strftime("superseded-%Y%m%d-%H%M%S")
        aside.mkdir()
        for step in later:
            folder = checkpoints.checkpoint_path(run, step)
            folder.rename(aside / folder.name)
        print(f"note: The checkpoints after step {state.step} were moved to {aside}.", file=sys.stderr)
    if not own:
        if home.metrics_file.exists():
            shutil.copy(home.metrics_file, run.metrics_file)
        if state.best and state.best.step != state.step and state.best.step in checkpoints.saved_steps(home):
            _bring_in(run, checkpoints.checkpoint_path(home, state.best.step), state.best.step)
        _bring_in(run, start, state.step)
