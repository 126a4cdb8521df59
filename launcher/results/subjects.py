"""Opens the subject of `eval` or `predict`: a run, or a standalone model in a folder or on the Hub."""

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardrun.launcher.results import models
from shardrun.trainer.checkpoint.run_identity import RunIdentity
from shardrun.trainer.config.data import Data
from shardrun.trainer.config.job import Job, Model
from shardrun.trainer.config.job_file import Overrides, load_job
from shardrun.trainer.config.model_files import ADAPTER_CONFIG, ModelFiles, class_names, find_model
from shardrun.trainer.run.files import read_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.migrations import build_keys
from shardrun.trainer.run.ownership import RECORD_FILE, read_record
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.file_names import TRAINING_CONFIG

if TYPE_CHECKING:
    from shardrun.launcher.results.unchanged import AsTrained

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_NO_DATA = "/no/training/data"
_SPLIT_KEYS = ("train", "eval", "test", "eval_size", "max_samples")
_HARMLESS_HOOKS = ("exact_match", "bleu", "rouge", "tool_calls")
_HEADS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
}
_PEFT_TYPES = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
}


@dataclass(frozen=True)
class Subject:
    """A model to try or score, with the job that says how its inputs are read."""

    job: Job
    label_names: list[str]
    run: RunFolder | None = None
    most_rows: int | None = None
    """How many rows an evaluation samples. None means all."""

    @cached_property
    def as_trained(self) -> "AsTrained | None":
        from shardrun.launcher.results.unchanged import AsTrained  # It imports torch.

        return AsTrained(self.run) if self.run else None

    def as_loaded(self, checkpoint: str | None, base: bool) -> AbstractContextManager[Job]:
        """Return a context manager that yields the job with `model` set to the model to load."""
        if self.run:
            return models.job_for_result(self.run, self.job, checkpoint, base)
        if checkpoint or base:
            raise UserError(
                f"--base and --checkpoint need a run folder, and {self.job.model.name} is a model."
            )
        return nullcontext(self.job)


def chosen_overrides(overrides: Overrides, is_wanted: Callable[[str], bool]) -> Overrides:
    if isinstance(overrides, Mapping):
        return {key: value for key, value in overrides.items() if is_wanted(key)}
    return [word for word in overrides if is_wanted(word.partition("=")[0])]


def _section(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    return values[key] if isinstance(values.get(key), dict) else {}


def _as_trained(trained: Mapping[str, Any], is_adapter: bool) -> dict[str, Any]:
    """Return the keys of an export's training job that control how inputs are read and answers are generated.

    The file may be a stranger's, so no key is taken that names a file or runs code.
    """
    data, model, settings = (_section(trained, key) for key in ("data", "model", "eval"))
    source = next((each for each in data.get("train") or () if isinstance(each, dict)), {})
    reading = {key: data[key] for key in Data.model_fields.keys() & data.keys() if key not in _SPLIT_KEYS}
    reading["columns"] = _section(data, "columns") | _section(source, "columns")
    if source.get("header") is not None:
        reading["header"] = source["header"]
    model_keys = {"template_args", *(("quantization", "config", *build_keys(model)) if is_adapter else ())}
    hooks = [hook for hook in settings.get("hooks") or () if isinstance(hook, dict)]
    return {
        "task": trained.get("task"),
        "model": {key: model[key] for key in model_keys & model.keys() & Model.model_fields.keys()},
        "data": reading,
        "execution": {"precision": _section(trained, "execution").get("precision")},
        "eval": {key: settings.get(key) for key in ("max_new_tokens", "num_beams")}
        | {"hooks": [hook for hook in hooks if hook.get("name") in _HARMLESS_HOOKS]},
    }


def _from_config(config: Mapping[str, Any], files: ModelFiles) -> dict[str, Any]:
    """Infer the task of a model that shardrun did not export, from its head."""
    architecture = str((config.get("architectures") or [""])[0])
    task = _PEFT_TYPES.get(str(files.adapter_config().get("task_type")))
    task = task or next((task for head, task in _HEADS.items() if architecture.endswith(head)), None)
    if task is None and architecture.endswith("ForMaskedLM"):
        raise UserError(f"{files.name} has no head for a task. Train it first, with `shardrun train`.")
    values: dict[str, Any] = {
        "task": task or ("seq2seq" if config.get("is_encoder_decoder") else "causal-lm")
    }
    if task == "text-classification":
        problem = (
            "multi-label" if config.get("problem_type") == "multi_label_classification" else "single-label"
        )
        values["data"] = {"problem": "regression" if len(config.get("id2label", "01")) == 1 else problem}
    return values


def _standalone(name: str, overrides: Overrides) -> Subject:
    placed = {"model": {"name": name}, "data": {"train": _NO_DATA}}
    # The other keys cannot be checked before the model's task is known.
    where = chosen_overrides(overrides, lambda key: key in ("model.revision", "model.base"))
    files = find_model(load_job(placed, where).model)
    folder = files.adapter or files.folder
    if Path(name).is_dir():  # Of a model on the Hub, only the small files are here yet.
        models.verify_export(folder, "Export it again.")
    if files.adapter and (record := read_record(folder / RECORD_FILE)):
        models.check_base_of_adapter(files, RunIdentity.stored_in(record), folder)
    config = read_json(folder / "config.json") or read_json(files.folder / "config.json")
    trained = read_json(folder / TRAINING_CONFIG)
    values = _as_trained(trained, bool(files.adapter)) if "task" in trained else _from_config(config, files)
    values |= {key: values.get(key, {}) | placed[key] for key in placed} | {"lora": bool(files.adapter)}
    job = load_job(values, overrides)
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    has_classes = job.traits.has_classes and job.data.problem != "regression"
    return Subject(job, class_names(names) if has_classes else [])


def open_subject(name: str, overrides: Overrides = ()) -> Subject:
    """Open a run's folder, an exported folder or a Hub id, or raise `UserError`."""
    path = Path(name).expanduser()
    is_model = any((path / file).is_file() for file in ("config.json", ADAPTER_CONFIG))
    if is_model and not (path / "job.yaml").is_file():
        return _standalone(str(path.absolute()), overrides)
    # `runs/typo` has the form of a Hub id, but its first part is a folder here.
    if _HUB_ID.fullmatch(name) and not Path(path.parts[0]).exists():
        try:
            return _standalone(name, overrides)
        except UserError as error:
            raise UserError(
                f"{name} is not a run folder or an export, so it is taken for a Hub id. {error}"
            ) from None
    if any(path.glob("*.gguf")):
        raise UserError(
            f"{name} holds a GGUF file. Serve it, and pass its run with `shardrun eval RUN --server URL`."
        )
    run = RunFolder.open(path)
    return Subject(models.job_of(run, overrides), models.label_names(run), run)
