"""Finding the model to load from a run: `final/`, one of its checkpoints, or the model that it began from."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from shardrun.trainer.checkpoint import folder as checkpoints
from shardrun.trainer.checkpoint.base_model import fingerprint, without_adapter
from shardrun.trainer.checkpoint.folder import CheckpointState
from shardrun.trainer.checkpoint.integrity import newest_sound, verify
from shardrun.trainer.checkpoint.run_identity import RunIdentity, check_same_job
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import Overrides, load_job
from shardrun.trainer.config.model_files import ADAPTER_CONFIG, ModelFiles, class_names, find_model, held_base
from shardrun.trainer.export.sharing import LINEAGE_FILE
from shardrun.trainer.resolving.starting_model import starting_files
from shardrun.trainer.run.cache import remembered_checksum
from shardrun.trainer.run.disk import writing_to
from shardrun.trainer.run.files import damaged_file, read_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.migrations import job_as_begun
from shardrun.trainer.run.ownership import RECORD_FILE, Record, read_record
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.file_names import TRAINING_CONFIG

if TYPE_CHECKING:
    from shardrun.trainer.model.spec import ModelSpec

TEMPORARY_REMEDY = "Set TMPDIR to a folder that has room."
TO_USE = "to use this run, or train it again with --restart"
_DESCRIPTIONS = (TRAINING_CONFIG, "metrics.json", LINEAGE_FILE)


class Checkpoint(NamedTuple):
    """A checkpoint whose weights have been verified."""

    folder: Path
    state: CheckpointState


def job_of(run: RunFolder, overrides: Overrides = ()) -> Job:
    """Load the run's job, with overrides applied and its `auto` keys as the run resolved them."""
    state = checkpoints.newest_state(run)
    begun = state.job if state else read_json(run.final / TRAINING_CONFIG)
    return job_as_begun(load_job(run.read_job().to_dict(), overrides), begun)


def is_finished(run: RunFolder) -> bool:
    """Return whether `final/` is the run's result: it exists, and the run has finished or has no checkpoint left."""
    return run.has_final and (
        run.read_status().get("state") == "finished" or not checkpoints.saved_steps(run)
    )


def final_step(run: RunFolder) -> int | None:
    step = read_json(run.final / "metrics.json").get("step")
    return step if isinstance(step, int) else None


def find_checkpoint(run: RunFolder, name: str | None) -> Checkpoint:
    """Return the checkpoint with this step or path. Without a `name`, return the newest with undamaged weights."""
    folders = checkpoints.step_folders(run.checkpoints)
    if name and not name.isdecimal():
        folder = run.checkpoints / name if (run.checkpoints / name).is_dir() else Path(name).absolute()
    elif name and int(name) in folders:
        folder = folders[int(name)]
    elif folders and not name:
        folder, state, damaged = newest_sound(list(folders.values()), weights_only=True)
        for finding in damaged.values():
            print(f"warning: {finding} Step {state.step} is used instead.", file=sys.stderr)
        return Checkpoint(folder, state)
    else:
        have = f"It has those of steps {', '.join(map(str, folders))}." if folders else "Train it first."
        raise UserError(f"{run.path} has no checkpoint{f' of step {name}' if name else ''}. {have}")
    return Checkpoint(folder, verify(folder, weights_only=True))


def label_names(run: RunFolder) -> list[str]:
    """Return the run's class names in the order of their ids. Empty for a task without classes."""
    if state := checkpoints.newest_state(run):
        return state.label_names
    names = read_json(run.final / "config.json").get("id2label", {})
    return class_names(names) if run.read_job().traits.has_classes else []


def scores_at(run: RunFolder, step: int) -> dict[str, dict[str, float]]:
    """Return the metrics of the model at `step`, by split."""
    if final_step(run) != step:
        return {"eval": scores} if (scores := run.evaluations().get(step)) else {}
    found = {name: read_json(run.path / f"{name}_results.json") for name in ("eval", "test")}
    for name, values in found.items():
        if not all(isinstance(value, int | float | None) for value in values.values()):
            raise damaged_file(run.path / f"{name}_results.json", "a score is not a number")
    return {name: values for name, values in found.items() if values}


def stored_identity(run: RunFolder) -> RunIdentity:
    """Return the identity of the run's result: that of `final/` if it is finished, else its newest checkpoint's."""
    identity = RunIdentity.of_run(run)
    if (record := read_record(run.final / RECORD_FILE)) and is_finished(run):
        return replace(identity, base_model=record.base_model)
    return identity


def verify_final(run: RunFolder) -> None:
    verify_export(
        run.final, f"Pass --checkpoint, or write final/ again with `shardrun train {run.job_file}`."
    )


def verify_export(folder: Path, remedy: str) -> None:
    """Raise `UserError` if an export lacks a file that loading needs, or its weights have changed."""
    for name, written in (read_record(folder / RECORD_FILE) or Record()).files.items():
        file, cause = folder / name, None
        if file.suffix == ".md" or name in _DESCRIPTIONS or written is None:
            continue
        if not file.is_file():
            cause = "is missing"
        elif remembered_checksum(file) == written.checksum:
            continue
        elif file.suffix == ".safetensors":
            cause = "is damaged or was replaced"
        elif file.suffix == ".json":
            read_json(file)
        if cause:
            raise UserError(f"{file} {cause}. {remedy}")


@dataclass(frozen=True)
class Exportable:
    """A checkpoint, with the job and the base model that it belongs to. Create one with `checked`."""

    checkpoint: Checkpoint
    job: Job
    spec: ModelSpec

    @classmethod
    def checked(cls, job: Job, checkpoint: Checkpoint) -> Exportable:
        """Raise `UserError` unless the job, its base model and its tokenizer are as they were in training."""
        from shardrun.trainer.resolving.identity import tokenizer_checksums
        from shardrun.trainer.resolving.job import resolve_model

        check_same_job(checkpoint.folder, checkpoint.state, job)
        spec = resolve_model(job, checkpoint.state.label_names)
        now = RunIdentity(
            base_model=fingerprint(spec.files), tokenizer=tokenizer_checksums(spec), files=spec.files
        )
        now.check(RunIdentity.stored_in(checkpoint.state), checkpoint.folder, TO_USE)
        return cls(checkpoint, job, spec)

    def write(
        self,
        run: RunFolder,
        folder: Path,
        merge: bool,
        compares_logits: bool = True,
        precision: str | None = None,
    ) -> None:
        """Export the checkpoint to an empty folder."""
        from shardrun.trainer.export.exporter import Export

        step = self.checkpoint.state.step
        export = Export(
            self.spec,
            self.job,
            folder,
            step,
            scores_at(run, step),
            compares_logits=compares_logits,
            precision=precision,
        )
        export.from_checkpoint(self.checkpoint.folder, self.checkpoint.state, merge)


def check_start(run: RunFolder, job: Job) -> None:
    """Check that the job's model is the one that the run began from."""
    files = starting_files(job, run)
    RunIdentity(base_model=fingerprint(files), files=files).check(stored_identity(run), run.path, TO_USE)


def check_base_of_adapter(files: ModelFiles, stored: RunIdentity, trained: Path) -> None:
    """Check that an exported adapter is about to be put on the base that it was trained on."""
    now = RunIdentity(base_model=without_adapter(fingerprint(files)), files=files)
    now.check(RunIdentity(base_model=without_adapter(stored.base_model)), trained, TO_USE)


@contextmanager
def job_for_result(run: RunFolder, job: Job, checkpoint: str | None, base: bool) -> Iterator[Job]:
    """Yield the job with its `model` pointing at `final/` or a checkpoint. With `base`, the model is left unchanged.

    A checkpoint is first exported to a temporary folder, so that the model tested is the one that would be shipped.
    Raises `UserError` if that model is damaged, or its base model has changed.
    """
    job = job.updated({"execution.deepspeed_config": None})
    if base and checkpoint:
        raise UserError("--base and --checkpoint name two models. Pass one.")
    if base:
        if job.model.name == run.read_job().model.name:  # An override may name another on purpose.
            check_start(run, job)
        yield job
        return
    with ExitStack() as stack:
        folder = run.final
        if checkpoint or not is_finished(run):
            source = find_checkpoint(run, checkpoint)
            print(f"Using {source.folder}", file=sys.stderr)
            with writing_to(Path(tempfile.gettempdir()), TEMPORARY_REMEDY):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardrun-")))
                Exportable.checked(job, source).write(run, folder, merge=False, compares_logits=False)
        else:
            verify_final(run)
        changes: dict[str, object] = {
            "name": str(folder),
            "revision": None,
            "chat_template": None,
            "add_tokens": [],
        }
        adapter = (folder / ADAPTER_CONFIG).exists()
        if not adapter:
            changes["quantization"] = "none"
        # The adapter's config has the path of the run folder as it was, and the run may have moved since.
        held = held_base(run.path) if adapter else None
        changes["base"] = str(held) if held else None
        job = job.updated({f"model.{key}": value for key, value in changes.items()} | {"lora": adapter})
        if adapter and folder == run.final:
            check_base_of_adapter(find_model(job.model), stored_identity(run), run.path)
        yield job
