"""Checkpoint folders: their `state.json`, and finding them."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from shardrun.trainer.config.job import Job
from shardrun.trainer.run import migrations
from shardrun.trainer.run.checksums import is_sealed, sealed
from shardrun.trainer.run.events import Event
from shardrun.trainer.run.files import read_json, sync, to_json, write_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import Written, is_inside
from shardrun.trainer.util.errors import UserError

FORMAT_VERSION = 3
STATE_FILE = "state.json"
EVENTS_FILE = "events.json"
INDEX_FILE = "index.json"
STEP_FOLDER = r"step-(\d{6}|[1-9]\d{6,})"

_OWN_FILE = re.compile(r"(state|events|index)\.json|part-\d+-\d+\.safetensors")


class DamagedCheckpoint(UserError):
    """A checkpoint's files are not as they were written."""

    def __init__(self, folder: Path, cause: str) -> None:
        self.finding = f"{folder} is damaged: {cause}."
        super().__init__(f"{self.finding} Restore it from a copy, or use an earlier checkpoint.")


class Best(BaseModel):
    """The step with the best evaluation so far, and its value of the `eval.best` score."""

    step: int
    score: float


class CheckpointState(BaseModel):
    """The contents of a checkpoint's `state.json`: everything that a resume needs besides the tensors."""

    format: int = FORMAT_VERSION
    step: int
    total_steps: int
    updates: int
    """The optimizer's own step count, which leaves out skipped steps."""
    loss_scale: float
    precision: str
    best: Best | None = None
    job_fingerprint: str
    data_fingerprint: str
    encoder_version: int
    sources_checksum: str = ""
    label_names: list[str] = []
    job: dict[str, Any]
    tensors: dict[str, str] = {}
    """For a checkpoint without an `index.json`: the file that holds each whole tensor."""
    files: dict[str, Written] = {}
    """Each of the checkpoint's other files, with its checksum."""
    base_model: dict[str, str] = {}
    """The `base_model.fingerprint` of the model that the run began from."""
    objective_inputs: dict[str, str] = {}
    """The checksums of the user's objective function, and of the files of a teacher or a separate reference model."""
    tokenizer: dict[str, str] = {}
    """A checksum of each of the tokenizer's files, and of the chat template."""
    best_hooks: dict[str, str] = {}
    """The checksum of the code of each of the user's hooks, if one of them computes `eval.best`."""
    rounded_adapter_output: bool = Field(False, exclude=True)
    """Whether the steps so far rounded a LoRA layer's output to 16 bits before adding it to the base layer's."""
    rope_followed_micro_batch: bool = Field(False, exclude=True)
    """Whether the steps so far took dynamic RoPE's frequencies from the longest example of each micro-batch."""


def checkpoint_path(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:06d}"


def files_by_name(folder: Path) -> list[str]:
    """Finds a checkpoint's files by their names alone, which works even if its `state.json` cannot be read."""
    return sorted(path.name for path in folder.glob("*") if _OWN_FILE.fullmatch(path.name))


def step_folders(parent: Path) -> dict[int, Path]:
    """Returns the checkpoints in `parent` by step, oldest first. A folder with no checkpoint file in it is skipped."""
    named = {
        int(path.name[5:]): path for path in parent.glob("step-*") if re.fullmatch(STEP_FOLDER, path.name)
    }
    return {step: named[step] for step in sorted(named) if files_by_name(named[step])}


def saved_steps(run: RunFolder) -> list[int]:
    return list(step_folders(run.checkpoints))


def latest_checkpoint(run: RunFolder) -> Path | None:
    """Returns the newest checkpoint with a readable state, or None. Raises `UserError` if no state is readable."""
    findings = []
    for folder in reversed(step_folders(run.checkpoints).values()):
        try:
            read_state(folder)
        except DamagedCheckpoint as damage:
            findings.append(damage.finding)
        else:
            return folder
    if findings:
        raise none_is_sound(findings)
    return None


def newest_state(run: RunFolder) -> CheckpointState | None:
    """Returns the newest checkpoint state that can be read, or None."""
    for folder in reversed(step_folders(run.checkpoints).values()):
        with suppress(DamagedCheckpoint):
            return read_state(folder)
    return None


def none_is_sound(findings: list[str]) -> UserError:
    """The error for a run whose checkpoints are all damaged, given what was found in each."""
    return UserError(
        f"{' '.join(findings)} There is no earlier checkpoint. Restore one from a copy, or train with --restart."
    )


def write_state(folder: Path, state: CheckpointState) -> None:
    """Writes `state.json` with its own checksum inside, so that one atomic rename updates both."""
    write_json(folder / STATE_FILE, sealed(json.loads(to_json(state.model_dump()))))
    sync(folder / STATE_FILE)


def read_state(folder: Path) -> CheckpointState:
    """Reads a checkpoint's state. Raises `DamagedCheckpoint`, or `UserError` if it is too new or no checkpoint."""
    if not files_by_name(folder):
        raise UserError(
            f"{folder} is not a checkpoint: it has no {STATE_FILE}. "
            "Give a folder such as RUN/checkpoints/step-000120."
        )
    try:
        values = read_json(folder / STATE_FILE)
    except UserError:
        raise DamagedCheckpoint(folder, f"{STATE_FILE} cannot be read") from None
    if isinstance(version := values.get("format"), int) and version > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer shardrun (format {version}). Upgrade to open it.")
    if migrations.must_be_sealed(values) and not is_sealed(values):
        raise DamagedCheckpoint(folder, f"{STATE_FILE} does not match its checksum")
    try:
        state = CheckpointState.model_validate(migrations.checkpoint_state(folder, values))
        Job.model_validate(state.job)
    except ValidationError:
        if is_sealed(values):
            raise UserError(f"{folder} was written by a newer shardrun. Upgrade to open it.") from None
        raise DamagedCheckpoint(folder, f"{STATE_FILE} is {'not valid' if values else 'missing'}") from None
    if not state.files:
        raise DamagedCheckpoint(folder, f"{STATE_FILE} is not valid")
    if not all(map(is_inside, state.files)):
        raise DamagedCheckpoint(folder, f"{STATE_FILE} names a file outside it")
    return state


def saved_events(folder: Path, state: CheckpointState) -> list[Event]:
    """Returns the run's events as they were when this checkpoint was saved, if it holds them."""
    return read_json(folder / EVENTS_FILE)["events"] if EVENTS_FILE in state.files else []
