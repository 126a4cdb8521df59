"""LLaMA-Factory's keys. Where the file is silent, its defaults apply."""

from pathlib import Path
from typing import Any

from shardrun.launcher.importing import trainer_arguments as shared
from shardrun.launcher.importing.translation import Translation, listed
from shardrun.trainer.config.yaml_text import read_mapping

_CATALOGUE = "dataset_info.json"


def _columns(t: Translation, place: str, entry: dict[str, Any]) -> dict[str, Any]:
    given = t.mapping(f"{place}.columns", entry.pop("columns", {}))
    columns: dict[str, Any] = {role: given.pop(role) for role in ("messages", "tools") if role in given}
    if t.get("stage") == "pt" and "prompt" in given:
        columns["text"] = given.pop("prompt")
    elif given.keys() & {"prompt", "query", "response"}:
        prompt = [given.pop("prompt", "instruction"), *listed(given.pop("query", None))]
        columns |= {"prompt": prompt, "response": given.pop("response", "output")}
    t.lose_inner(
        f"{place}.columns", [role for role, name in given.items() if (role, name) != ("system", "system")]
    )
    return columns


def _sources(t: Translation, key: str) -> list[dict[str, Any]]:
    """A data set is a name in a catalogue, which is looked for from the shell's folder and above the file."""
    named = Path(str(t.get("dataset_dir", "data")))
    candidates = [named, *(parent / named for parent in t.file.absolute().parents)]
    folder = next((folder for folder in candidates if (folder / _CATALOGUE).is_file()), None)
    catalogue = read_mapping(folder / _CATALOGUE) if folder else {}
    sources = []
    for name in map(str, listed(t.get(key))):
        place = f"{key}.{name}"
        entry = t.mapping(place, catalogue.get(name, {}))
        if entry.get("ranking"):
            raise t.refuse_preferences(f"The ranked data set {name}")
        if "hf_hub_url" in entry:
            source = {"path": entry.pop("hf_hub_url")}
        elif folder and "file_name" in entry:
            source = {"path": t.path(folder / str(entry.pop("file_name")), local=True)}
        elif t.get("dataset_dir") == "ONLINE":
            source = {"path": name}
        else:
            source = {"path": t.path(named / f"{name}.json", local=True)}
            t.notes.append(
                f"{named / _CATALOGUE} does not locate {name}, so {source['path']} is a guess: check it."
            )
        source |= {detail: entry.pop(detail) for detail in ("subset", "split") if detail in entry}
        if columns := _columns(t, place, entry):
            source["columns"] = columns
        detected = ("formatting", "tags", "ranking", "file_name", "ms_hub_url", "om_hub_url")
        t.lose_inner(place, [detail for detail in entry if detail not in detected])
        sources.append(source)
    return sources


def _data(t: Translation) -> None:
    sources = _sources(t, "dataset")
    t.put("data.train", sources, "dataset", "dataset_dir")
    if t.get("eval_dataset"):
        t.put("data.eval", _sources(t, "eval_dataset"), "eval_dataset")
    else:
        t.put("data.eval_size", t.number("val_size"), "val_size")
    t.put("data.max_length", t.number("cutoff_len", 2048), "cutoff_len")
    if each := t.number("max_samples"):
        t.put("data.max_samples", each * len(sources), "max_samples")
        t.notes.append(
            f"max_samples took the first {each:,} rows of each data set; here the draw is at random."
        )
    if t.flag("train_on_prompt") or t.flag("mask_history"):
        t.put("data.train_on", "all" if t.flag("train_on_prompt") else "last")
    t.credit("data.train_on", "train_on_prompt", "mask_history")
    if t.flag("disable_shuffling"):
        t.put("data.shuffle", False)
    t.credit("data.shuffle", "disable_shuffling")
    t.copy({"default_system": "data.system"})


def _adapter(t: Translation) -> None:
    kind = t.get("finetuning_type", "lora")
    if kind not in ("lora", "full"):
        raise t.refusal(f"finetuning_type: {kind} is not supported. Use lora or full.")
    t.put("lora", {} if kind == "lora" else False, "finetuning_type")
    if kind == "full":
        return
    rank, targets = t.number("lora_rank", 8), listed(t.get("lora_target", "all"))
    t.put("lora.r", rank, "lora_rank")
    t.put("lora.alpha", t.number("lora_alpha", 2 * rank), "lora_alpha")
    t.put("lora.targets", "all-linear" if targets == ["all"] else targets, "lora_target")
    t.copy({"lora_dropout": "lora.dropout"})
    if t.get("additional_target"):
        t.put("lora.modules_to_save", listed(t.get("additional_target")), "additional_target")
    if len(adapters := listed(t.get("adapter_name_or_path"))) == 1 and not t.flag("create_new_adapter"):
        t.put("model.name", t.path(adapters[0]), "adapter_name_or_path")
    if (bits := t.number("quantization_bit")) in (4, 8):
        t.put("model.quantization", f"{bits}bit", "quantization_bit")
        if t.get("quantization_method") in ("bnb", "bitsandbytes"):
            t.credit("model.quantization", "quantization_method")
    t.lose("weights are quantized by bitsandbytes, to 4 or 8 bits", "quantization_bit", "quantization_method")


def _vocabulary(t: Translation) -> None:
    if tokens := listed(t.get("add_tokens")) + listed(t.get("add_special_tokens")):
        t.put("model.add_tokens", tokens, "add_tokens", "add_special_tokens")
    t.needless("embeddings grow when tokens are added", "resize_vocab")
    if t.get("template") == "chatml":
        t.put("model.chat_template", "chatml", "template")
    t.lose("the tokenizer's template is used; model.chat_template can name another model's", "template")
    if t.get("enable_thinking") is not None:
        t.put("model.template_args.enable_thinking", t.flag("enable_thinking"), "enable_thinking")


def translate(t: Translation) -> None:
    stage = t.get("stage", "sft")
    if stage not in ("sft", "pt"):
        raise t.refuse_preferences(f"stage: {stage}")
    t.put("task", "causal-lm", "stage")
    t.put("model.name", t.path(t.get("model_name_or_path")), "model_name_or_path")
    t.copy({"model_revision": "model.revision"})
    _adapter(t)
    _vocabulary(t)
    _data(t)
    packed = t.flag("packing", stage == "pt") or t.flag("neat_packing")
    shared.batch(t, "per_device_train_batch_size", 8, "packing", packed)
    t.put("train.epochs", t.number("num_train_epochs", 3), "num_train_epochs")
    t.put("train.learning_rate", 5e-5)
    shared.optimizer(t, "optim")
    shared.schedule(t, "lr_scheduler_type", "linear", warmup_ratio=0)
    shared.shared_keys(t)
