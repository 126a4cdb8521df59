"""A checkpoint on disk, apart from its tensors: its state, its place among the others, whether it suits a job."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.identity import changed_keys
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.run_folder import RunFolder, read_json

FORMAT_VERSION = 1
STATE_FILE = "state.json"


class Best(BaseModel):
    step: int
    score: float


class State(BaseModel):
    format: int = FORMAT_VERSION
    step: int
    total_steps: int
    updates: int
    """Steps that reached the weights: the optimizer's own count."""
    loss_scale: float
    precision: str
    best: Best | None = None
    job_fingerprint: str
    data_fingerprint: str
    label_names: list[str] = []
    job: dict[str, Any]
    tensors: dict[str, str]
    """`<key>/<parameter name>` to the file that holds that tensor, whole."""


def checkpoint_path(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:06d}"


def saved_steps(run: RunFolder) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in run.checkpoints.glob("step-*"))
    return sorted(int(match[1]) for match in names if match)


def latest_checkpoint(run: RunFolder) -> Path | None:
    steps = saved_steps(run)
    return checkpoint_path(run, steps[-1]) if steps else None


def read_state(folder: Path) -> State:
    values = read_json(folder / STATE_FILE)
    if values.get("format", 0) > FORMAT_VERSION:
        raise UserError(
            f"{folder} was written by a newer shardrun (format {values['format']}). Upgrade to open it."
        )
    try:
        state = State.model_validate(values)
    except ValidationError:
        raise UserError(
            f"{folder} is not a checkpoint: it has no valid {STATE_FILE}. Give a folder such as "
            "RUN/checkpoints/step-000120, or delete this one to resume from the one before."
        ) from None
    for file in set(state.tensors.values()):
        if not (folder / file).is_file():
            raise UserError(
                f"{folder / file} is missing. Delete {folder} to resume from the checkpoint before it."
            )
    return state


def check_same_job(folder: Path, state: State, job: Job) -> None:
    if changed := changed_keys(Job.model_validate(state.job), job):
        raise UserError(
            f"{folder} belongs to another job: {'; '.join(changed)}. "
            "Undo that to resume, set another `output`, or pass --restart to delete the old run."
        )


def check_same_data(folder: Path, state: State, fingerprint: str, total_steps: int) -> None:
    if state.data_fingerprint != fingerprint:
        raise UserError(
            f"{folder} was trained on other examples: the contents of data.train, data.eval or data.test, or the "
            "tokenizer, have changed. Restore them to resume, set another `output`, or pass --restart."
        )
    if state.step > total_steps:
        raise UserError(
            f"{folder} is at step {state.step}, past this job's {total_steps} steps. "
            "Raise train.max_steps or train.epochs, or pass --restart."
        )


def remove(folder: Path) -> None:
    """Hidden first, so that a kill halfway leaves no part of it to be resumed from."""
    hidden = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}")
    folder.rename(hidden)
    shutil.rmtree(hidden)


def remove_leftovers(run: RunFolder) -> None:
    for folder in run.checkpoints.glob(".step-*"):
        shutil.rmtree(folder)


def rotate(run: RunFolder, keep: int, best: Best | None) -> None:
    for step in saved_steps(run)[:-keep]:
        if best is None or step != best.step:
            remove(checkpoint_path(run, step))
