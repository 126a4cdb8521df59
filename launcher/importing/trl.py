"""Translating a config of one of TRL's scripts, with the alignment handbook's keys for mixing data sets."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from shardrun.launcher.importing import adapters
from shardrun.launcher.importing import trainer_arguments as shared
from shardrun.launcher.importing.translation import Translation, listed
from shardrun.launcher.importing.trl_trainers import LEARNING_RATES, trainer_of, translate_objective
from shardrun.trainer.config.data import Source
from shardrun.trainer.util.errors import UserError

_COMPLETION_COLUMNS = {"prompt", "completion"}


def _source(t: Translation, path: Any, **details: Any) -> dict[str, Any]:
    kept = {key: value for key, value in details.items() if value and (key, value) != ("weight", 1)}
    return {"path": t.path(path), **kept}


def _entries(t: Translation, place: str, entries: Any) -> list[dict[str, Any]]:
    sources = []
    for index, given in enumerate(listed(entries)):
        entry = t.mapping(f"{place}.{index}", given)
        path = entry.pop("id", None) or entry.pop("path", None)
        if not path:
            raise t.refusal(f"{place}.{index} names no data set. Add its id or path.")
        subset = entry.pop("config", None) or entry.pop("name", None)
        split, weight = entry.pop("split", None), entry.pop("weight", None)
        if path in ("json", "csv", "parquet", "text") and "data_files" in entry:
            sources += [_source(t, file, weight=weight) for file in listed(entry.pop("data_files"))]
        else:
            sources.append(_source(t, path, subset=subset, split=split, weight=weight))
        if entry.pop("columns", None):
            t.lose_inner(
                f"{place}.{index}", ["columns"], "the columns are detected; data.columns names others"
            )
        t.lose_inner(f"{place}.{index}", entry)
    return sources


def _sources(t: Translation) -> None:
    if t.get("dataset_mixture"):
        mix = t.mapping("dataset_mixture", t.get("dataset_mixture"))
        sources = _entries(t, "dataset_mixture.datasets", mix.pop("datasets", None))
        t.put("data.train", sources, "dataset_mixture")
        t.put("data.eval_size", mix.pop("test_split_size", 0))
        t.put("data.seed", mix.pop("seed", 0))
        t.lose_inner("dataset_mixture", mix)
    elif t.get("dataset_mixer"):
        mixer = t.mapping("dataset_mixer", t.get("dataset_mixer"))
        splits = [str(split) for split in listed(t.get("dataset_splits", ["train", "test"]))]
        train = [
            _source(t, path, split=split, weight=weight)
            for path, weight in mixer.items()
            for split in splits
            if "train" in split
        ]
        held_out = [
            _source(t, path, split=split) for path in mixer for split in splits if "train" not in split
        ]
        t.put("data.train", train, "dataset_mixer", "dataset_splits")
        t.put("data.eval", held_out)
    elif t.get("datasets"):
        t.put("data.train", _entries(t, "datasets", t.get("datasets")), "datasets")
        t.put("data.eval_size", t.number("test_split_size"), "test_split_size")
    elif name := t.get("dataset_name"):
        details = {"subset": t.get("dataset_config")}
        train_source = _source(t, name, split=t.get("dataset_train_split"), **details)
        t.put("data.train", [train_source], "dataset_name", "dataset_config", "dataset_train_split")
        if t.flag("eval_strategy") or t.flag("evaluation_strategy"):
            held_out = [_source(t, name, split=t.get("dataset_test_split", "test"), **details)]
            t.put("data.eval", held_out, "dataset_test_split")
        else:
            t.put("data.eval_size", 0)


def _data(t: Translation) -> None:
    _sources(t)
    key = t.first("max_length", "max_seq_length")
    if "max_length" in t.source and t.get(key) is None and not t.flag("packing"):
        t.notes.append("A blank max_length means no limit in TRL. Here it is the model's, at most 8,192.")
    else:
        t.put("data.max_length", t.number(key, 1024), key)


def _has_completions(t: Translation) -> bool | None:
    """Return whether the first row has a prompt and a completion, as TRL checks. None if it is not in a local file."""
    from shardrun.trainer.data.readers.rows import Reading
    from shardrun.trainer.data.readers.sources import find_parts

    for source in t.job["data"].get("train", [])[:1]:
        path = ((t.out.parent if t.out else Path()) / Path(source["path"]).expanduser()).resolve()
        with suppress(UserError):  # `shardrun data` will say what is wrong with it.
            part = find_parts(Source(path=str(path)), "train")[0]
            for row in part.rows(Reading(frozenset(_COMPLETION_COLUMNS))):
                return row.values.keys() >= _COMPLETION_COLUMNS
    return None


def _trained_tokens(t: Translation) -> None:
    """Set `data.train_on` and the text column for the SFT trainer, the only one that can train on prompts."""
    if t.get("dataset_text_field", "text") != "text":
        t.put("data.columns.text", t.get("dataset_text_field"))
    t.credit("data.columns", "dataset_text_field")
    has_completions = _has_completions(t)
    replies = t.flag("assistant_only_loss") or t.flag("completion_only_loss", bool(has_completions))
    t.put("data.train_on", "replies" if replies else "all", "assistant_only_loss", "completion_only_loss")
    if not replies and has_completions is None and t.get("completion_only_loss") is None:
        t.notes.append(
            "TRL trains every token of a chat, so data.train_on is `all`. The data is not at hand: set it to "
            "`replies` if it has prompt and completion columns, where TRL trains only the completion."
        )


def _adapter(t: Translation) -> None:
    t.put("lora", {"r": 16, "alpha": 32, "dropout": 0.05} if t.flag("use_peft") else False, "use_peft")
    if t.job["lora"]:
        t.copy({f"lora_{name}": f"lora.{name}" for name in ("r", "alpha", "dropout", "modules_to_save")})
        key = "lora_target_modules"
        adapters.put_targets(t, str(t.get("model_name_or_path")), t.get(key), False, key)
        adapters.put_variant(t)
        t.needless("it follows from the task", "lora_task_type")
    else:
        adapters.ignore_settings(t, "the file names no adapter")
    shared.quantization(t)


def translate(t: Translation) -> None:
    trainer = trainer_of(t)
    translate_objective(t, trainer)
    t.put("model.name", t.path(t.get("model_name_or_path")), "model_name_or_path")
    t.copy({"model_revision": "model.revision"})
    if t.get("chat_template"):
        shared.template_text(t, "chat_template")
    if t.get("chat_template_path"):
        t.put("model.chat_template", t.path(t.get("chat_template_path")), "chat_template_path")
    _adapter(t)
    _data(t)
    if trainer == "sft":
        _trained_tokens(t)
    shared.batch(t, "per_device_train_batch_size", 8, "packing", t.flag("packing"))
    t.put("train.epochs", t.number("num_train_epochs", 3), "num_train_epochs")
    t.put("train.learning_rate", LEARNING_RATES[trainer])
    shared.optimizer(t, "optim")
    shared.schedule(t, "lr_scheduler_type", "linear", warmup_ratio=0)
    shared.shared_keys(t)
