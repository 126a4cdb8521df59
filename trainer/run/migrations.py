"""Turns what an earlier release stored into today's types, as it is read. No other module knows of those releases.

| checkpoint format | encoder version | what that release did not store                               |
|-------------------|-----------------|---------------------------------------------------------------|
| 1                 | 1               | checksums, `index.json`, the record of its files, `auto` keys |
| 2                 | 3               | checksums of the tokenizer, of remote code and of the sources |

Where a stored run needs other behaviour to keep its curve, the rest of the code reads a value that names that
behaviour, such as a field of `BuildRules`. It never asks which release wrote the run.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from shardrun.trainer.config.auto_keys import with_stored_values
from shardrun.trainer.config.job import Job, Model
from shardrun.trainer.util.file_names import TRAINING_CONFIG

if TYPE_CHECKING:  # It would bring the Hub's client into the quick commands.
    from shardrun.trainer.config.model_files import ModelFiles


@dataclass(frozen=True)
class BuildRules:
    """How a model is built. A new run follows every rule, and a run from the first release follows none."""

    loads_published_class: bool = True
    """Load a multimodal checkpoint with the class that it was published with, which keeps its parameter names."""
    removes_towers: bool = True
    """Freeze the vision and audio towers, and take them out of the model while it trains."""
    only_projections: bool = True
    """Adapt and quantize only the model's `projections`, and not every linear layer."""
    quantizes_experts: bool = True
    """Quantize the experts of an MoE model along with its linear layers."""
    keeps_wide_tensors: bool = True
    """In a 16-bit model, do not round the buffers and the weights that are meant to stay in fp32."""
    reads_processor_template: bool = True
    """Take the chat template from `chat_template.json` if the tokenizer has none."""
    skips_known_tokens: bool = True
    """Leave a chat template's tokens untrained if the model has already learned their embeddings."""


def build_rules(model: Model) -> BuildRules:
    return BuildRules(*(not model.legacy for _ in fields(BuildRules)))


def build_keys(stored_model: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of an export's `model` section that decide its `build_rules`."""
    return {"legacy": stored_model.get("legacy", False)}


def job_as_begun(job: Job, stored: Mapping[str, Any]) -> Job:
    """Fills each `auto` key and the build rules from the stored run, so that a resume does not decide them again.

    `stored` is the job in a checkpoint or in `final/`. If it lacks a key, the run began before that key existed.
    """
    if stored.get("task") == job.task:
        before_the_keys = {"problem": "single-label", "stratify": False} if job.traits.problems else {}
        job = with_stored_values(job, before_the_keys | stored.get("data", {}))
    if "model" in stored and stored["model"].get("legacy", True):
        return job.updated({"model.legacy": True})
    return job


_OVERRIDES = "adapter/overrides"
_CODE = "The code of "
_KINDS_SINCE_FORMAT_3 = ("code/", _OVERRIDES, "imported module ")


def files_as_begun(files: ModelFiles, stored: Mapping[str, str], prefix: str = "") -> ModelFiles:
    """Returns the files as a stored run uses them. `stored` has their checksums, under names that start with `prefix`.

    A run that began before format 3 did not apply its adapter's `model.config`, and has no checksum of it.
    """
    overrides = files.overrides if prefix + _OVERRIDES in stored else {}
    return replace(files, overrides=overrides, begun=True)


def comparable_checksums(now: Mapping[str, str], stored: Mapping[str, str]) -> dict[str, str]:
    """Drops from `now` the kinds of checksum that `stored` has none of, since its release may not have taken them."""
    absent = [kind for kind in _KINDS_SINCE_FORMAT_3 if not any(kind in name for name in stored)]
    return {name: value for name, value in now.items() if not any(kind in name for kind in absent)}


def event_values(event: dict[str, Any]) -> dict[str, Any]:
    """Completes an event of metrics.jsonl. Before there were background saves, training waited for the whole save."""
    if event["event"] == "save" and "blocked_seconds" not in event:
        return event | {"blocked_seconds": event.get("seconds")}
    return event


def must_be_sealed(state: Mapping[str, Any]) -> bool:
    """Whether a `state.json` with these values was written with a checksum of its own."""
    return state.get("format") not in (None, 1) or bool(state.keys() & {"files", "checksum"})


def checkpoint_state(folder: Path, state: dict[str, Any]) -> dict[str, Any]:
    """Converts the values of an earlier `state.json` to the current format. The caller still has to validate them."""
    if state.get("format") not in (1, 2):
        return state
    state = {"encoder_version": 1} | state
    state["rounded_adapter_output"] = state.get("precision") != "fp32"
    state["rope_followed_micro_batch"] = True
    if state["format"] == 2:
        # The name of the user's objective had its whole path.
        state["objective_inputs"] = {
            _CODE + Path(name.removeprefix(_CODE)).name if name.startswith(_CODE) else name: value
            for name, value in state.get("objective_inputs", {}).items()
        }
    elif isinstance(tensors := state.get("tensors"), dict):
        state["files"] = {name: _without_checksum(folder / name) for name in set(map(str, tensors.values()))}
    return state


def _without_checksum(file: Path) -> dict[str, int]:
    with suppress(OSError):
        status = file.stat()
        return {"size": status.st_size, "mtime_ns": status.st_mtime_ns}
    return {"size": 0, "mtime_ns": 0}  # Verifying the checkpoint reports the file as missing.


def index_of_whole_tensors(folder: Path, tensors: Mapping[str, str]) -> dict[str, Any]:
    """Makes the values of an `index.json` for a format-1 checkpoint, from the headers of the files in `tensors`."""
    files = sorted(set(tensors.values()))
    shapes: dict[str, list[int]] = {}
    for name in files:
        # Verifying the checkpoint reports a damaged file, if that file is needed.
        with suppress(OSError, SafetensorError), safe_open(folder / name, "numpy") as file:
            shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    pieces = {
        name: {"shape": shapes.get(name, ()), "starts": [0], "files": [files.index(file)]}
        for name, file in tensors.items()
    }
    return {"files": files, "tensors": pieces}


_RUN_FILES = (
    "job.yaml", "plan.json", "fallback.json", "trackers.json",
    "eval_results.json", "test_results.json", "eval_predictions.jsonl", "test_predictions.jsonl",
)  # fmt: skip
# The names that Transformers, PEFT or shardrun would read as a part of an export.
_EXPORT_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_|training_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors"
    r"|(model\.safetensors\.index|tokenizer|added_tokens|special_tokens_map|metrics)\.json|chat_template\.jinja"
    r"|README\.md"
)


def unrecorded_run_files(folder: Path) -> dict[str, None]:
    """Stands in for the record of a run folder that has none. Its files are set aside, and never deleted."""
    return dict.fromkeys(name for name in _RUN_FILES if (folder / name).is_file())


def unrecorded_export_files(folder: Path) -> dict[str, None]:
    """Stands in for the record of an export that has none. Its files are set aside, and never deleted."""
    if not (folder / TRAINING_CONFIG).is_file():
        return {}
    return dict.fromkeys(path.name for path in sorted(folder.iterdir()) if _EXPORT_FILE.fullmatch(path.name))


@dataclass(frozen=True)
class Correction:
    """A fix that changed the tokens or the labels that some rows give. A resume names it."""

    version: int
    """The `ENCODER_VERSION` that brought it."""
    tasks: tuple[str, ...]
    """The tasks whose rows it can change. Empty means all."""
    description: str
    ignored_field: str | None = None
    """For a fix that moves rows between the splits: the field that `data.ignore` must list to undo it."""


_CHATS = ("causal-lm", "reward-model")
_CLASSES = ("text-classification",)
CORRECTIONS = (
    Correction(3, _CHATS, "Messages marked as not to be trained, and a pair's shared replies, are not trained."),
    Correction(3, _CHATS, "Refusals, reasoning parts, `kto_tag` and Gemini's system prompts and scores are read."),
    Correction(3, _CHATS, "Tool definitions, calls and results are read whole, with the text beside a call."),
    Correction(3, _CHATS, "A prompt is kept before a response of several turns, and `chat_template_kwargs` apply."),
    Correction(3, _CHATS, "A reply is trained after the generation prompt, with the token that the model stops at."),
    Correction(3, ("seq2seq",), "A source and a target are tagged with the languages that their columns name."),
    Correction(3, _CLASSES, "Rows with the label -1 are set aside."),
    Correction(4, _CHATS, "Replies are ranked by a `score` or `rank` list. A reply's masked parts are not trained."),
    Correction(4, _CHATS, "Templated text is not wrapped again, and a special token in a message stays text."),
    Correction(4, _CHATS, "A chat template that writes today's date is given a fixed one."),
    Correction(4, _CLASSES, "Labels with spaces between them, such as `0 2`, are several labels."),
    Correction(4, (), "A 32-bit float is read as it was written, such as 0.1."),
    Correction(4, (), "A `split` column divides its file. data.ignore=[split] reads it as before.", "split"),
)  # fmt: skip


def corrections_since(encoder_version: int, task: str) -> list[Correction]:
    return [
        each
        for each in CORRECTIONS
        if each.version > encoder_version and (task in each.tasks or not each.tasks)
    ]
