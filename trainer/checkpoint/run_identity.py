"""`RunIdentity`: all that a run's result depends on, and the comparison with what a run has stored.

Resuming, evaluating, exporting and sweeping each compare the parts that they are about to use.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardrun.trainer.checkpoint.base_model import changed_names, describe_change
from shardrun.trainer.checkpoint.folder import CheckpointState, newest_state
from shardrun.trainer.config.identity import changed_keys
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import ModelFiles
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.migrations import Correction, corrections_since, job_as_begun
from shardrun.trainer.run.ownership import RECORD_FILE, Record, read_record
from shardrun.trainer.util.errors import UserError

if TYPE_CHECKING:  # It would bring NumPy into the quick commands.
    from shardrun.trainer.data.examples import PreparedData

Checksums = Mapping[str, str]

CODE = "The code of "
_TO_RESUME = "to resume, set another `output`, or pass --restart"
_STORED_FIELDS = (
    "objective_inputs", "base_model", "tokenizer", "data_fingerprint", "encoder_version", "sources_checksum",
)  # fmt: skip
_FINDINGS = {
    "job": "{trained} belongs to another job: {what}.",
    "objective_inputs": "{what} has changed since {trained} was saved.",
    "base_model": "The base model is not the one that {trained} was trained from: {what}.",
    "tokenizer": "The tokenizer is not the one that {trained} was trained with: {what} has changed.",
    "best_hooks": "The hook {what} has changed since {trained} was saved, and eval.best compares its scores.",
    "data_fingerprint": "{trained} was trained on other examples: {what}.",
}


@dataclass(frozen=True)
class RunIdentity:
    """Identifies a run. An empty field is not compared: either the caller does not need it, or it was not stored."""

    job: Mapping[str, Any] = field(default_factory=dict)
    """The job's values. `config.identity` says which of them count."""
    objective_inputs: Checksums = field(default_factory=dict)
    """The user's objective with the modules that it imports, and a teacher or another reference."""
    base_model: Checksums = field(default_factory=dict)
    """The `fingerprint` of the starting model: its weights, config, remote code and adapter, with its overrides."""
    tokenizer: Checksums = field(default_factory=dict)
    """The tokenizer's files and the chat template."""
    data_fingerprint: str = ""
    """The examples of every split, as tokens."""
    encoder_version: int = 0
    """The version of the code that read the rows."""
    sources_checksum: str = ""
    """The files that the rows were read from. With `encoder_version`, it tells why the examples have changed."""
    best_hooks: Checksums = field(default_factory=dict)
    """The code of the user's hooks, by name, if one of them gives the score that picks the best step."""
    files: ModelFiles | None = field(default=None, compare=False)
    """Where the starting model is now, for messages."""

    @classmethod
    def stored_in(cls, source: CheckpointState | Record) -> RunIdentity:
        """Reads the identity from a checkpoint's state, or from an export's record, which does not hold the job."""
        identity = cls(**{name: getattr(source, name) for name in _STORED_FIELDS})
        if isinstance(source, Record):
            return identity
        # Until a step has been picked, a hook may still be corrected.
        return replace(identity, job=source.job, best_hooks=source.best_hooks if source.best else {})

    @classmethod
    def of_run(cls, run: RunFolder) -> RunIdentity:
        """Reads a run's identity from its newest checkpoint or, if it has none, from the record in `final/`."""
        return cls.stored_in(newest_state(run) or read_record(run.final / RECORD_FILE) or Record())

    def as_fields(self) -> dict[str, Any]:
        """The fields that a checkpoint's state and an export's record both have."""
        return {name: getattr(self, name) for name in _STORED_FIELDS}

    def differences(self, stored: RunIdentity) -> dict[str, str]:
        """Describes each difference from the stored identity, by the name of the field that differs."""
        found = {}
        if self.job and stored.job:
            then = job_as_begun(Job.model_validate(dict(stored.job)), stored.job)
            now = job_as_begun(Job.model_validate(dict(self.job)), stored.job)
            found["job"] = "; ".join(changed_keys(then, now))
        if names := changed_names(stored.objective_inputs, self.objective_inputs):
            found["objective_inputs"] = names[0]
        if names := changed_names(stored.base_model, self.base_model):
            found["base_model"] = describe_change(names, stored.base_model, self.base_model, self.files)
        if names := changed_names(stored.tokenizer, self.tokenizer):
            found["tokenizer"] = names[0]
        edited = (name for name, code in self.best_hooks.items() if stored.best_hooks.get(name, code) != code)
        found["best_hooks"] = next(edited, "")
        if self.data_fingerprint and stored.data_fingerprint not in ("", self.data_fingerprint):
            found["data_fingerprint"] = (
                "the contents of data.train, data.eval or data.test, the way they are read, or the tokenizer, "
                "have changed"
            )
        return {part: what for part, what in found.items() if what}

    def check(self, stored: RunIdentity, trained: Path, purpose: str = _TO_RESUME) -> None:
        """Raises `UserError` for the first difference. `trained` is the checkpoint, export or run that stored it."""
        for part, what in self.differences(stored).items():
            finding = _FINDINGS[part].format(trained=trained, what=what)
            raise UserError(f"{finding} {'Undo that' if part == 'job' else 'Restore that'} {purpose}.")

    def corrections_for(self, task: str, data: PreparedData) -> list[Correction]:
        """Lists the later fixes to the readers that may explain why unchanged sources now give different examples."""
        sources_changed = self.sources_checksum not in ("", data.sources_checksum)
        if sources_changed or self.data_fingerprint == data.fingerprint:
            return []
        return corrections_since(self.encoder_version, task)


def check_same_job(folder: Path, state: CheckpointState, job: Job) -> None:
    """Raises `UserError` if the job differs from the checkpoint's in a key that a resume may not change."""
    RunIdentity(job.to_dict()).check(
        RunIdentity.stored_in(state), folder, f"{_TO_RESUME} to delete the old run"
    )


def check_resume(
    folder: Path, state: CheckpointState, identity: RunIdentity, data: PreparedData, total_steps: int
) -> None:
    """Raises `UserError` unless the run with this identity may go on from the checkpoint."""
    stored = RunIdentity.stored_in(state)
    # The tokenizer's files are not compared, since the examples' fingerprint shows any change that matters.
    identity = replace(identity, tokenizer={})
    if corrections := stored.corrections_for(identity.job["task"], data):
        if not identity.job["checkpoint"]["accept_corrections"]:
            cause = "The cause" if stored.sources_checksum else "Unless the data has changed, the cause"
            lines = [
                f"{folder} was trained on other examples than these rows give now. {cause} is one of these "
                "corrections to how shardrun reads rows:",
                *(f"  {correction.description}" for correction in corrections),
                "To go on from it with the corrected rows, set checkpoint.accept_corrections=true; the curve will "
                "differ from here on. To train on them from the start, pass --restart. `eval` and `export` work as "
                "they are.",
            ]
            raise UserError("\n".join(lines))
        identity = replace(identity, data_fingerprint="")
    identity.check(stored, folder)
    if state.step > total_steps:
        raise UserError(
            f"{folder} is at step {state.step}, past this job's {total_steps} steps. "
            "Raise train.max_steps or train.epochs, or pass --restart."
        )
