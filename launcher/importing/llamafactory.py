"""Translating a LLaMA-Factory config. Keys that it leaves out take LLaMA-Factory's defaults."""

from pathlib import Path
from typing import Any

from shardrun.launcher.importing import adapters, objectives
from shardrun.launcher.importing import trainer_arguments as shared
from shardrun.launcher.importing.translation import Translation, listed
from shardrun.trainer.config.job import Model
from shardrun.trainer.config.model_files import find_model
from shardrun.trainer.run.files import read_json
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.yaml_text import read_mapping

_CATALOGUE = "dataset_info.json"


def _columns(t: Translation, place: str, entry: dict[str, Any]) -> dict[str, Any]:
    given = t.mapping(f"{place}.columns", entry.pop("columns", {}))
    columns: dict[str, Any] = {role: given.pop(role) for role in ("messages", "tools") if role in given}
    if _stage(t) == "pt" and "prompt" in given:
        columns["text"] = given.pop("prompt")
    elif given.keys() & {"chosen", "rejected"}:
        columns |= {role: given.pop(role) for role in ("chosen", "rejected") if role in given}
        if prompt := [given.pop(role) for role in ("prompt", "query") if role in given]:
            columns["prompt"] = prompt
    elif given.keys() & {"prompt", "query", "response"}:
        prompt = [given.pop("prompt", "instruction"), *listed(given.pop("query", None))]
        columns |= {"prompt": prompt, "response": given.pop("response", "output")}
    if "kto_tag" in given and _stage(t) == "kto":
        columns["label"] = given.pop("kto_tag")
    t.lose_inner(
        f"{place}.columns", [role for role, name in given.items() if (role, name) != ("system", "system")]
    )
    return columns


def _sources(t: Translation, key: str) -> list[dict[str, Any]]:
    """Look up data set names in `dataset_info.json`, found from the working directory or a parent of the file."""
    named = Path(str(t.get("dataset_dir", "data")))
    candidates = [named, *(parent / named for parent in t.file.absolute().parents)]
    folder = next((folder for folder in candidates if (folder / _CATALOGUE).is_file()), None)
    catalogue = read_mapping(folder / _CATALOGUE) if folder else {}
    sources = []
    for name in map(str, listed(t.get(key))):
        place = f"{key}.{name}"
        entry = t.mapping(place, catalogue.get(name, {}))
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
        t.lose_unusual(f"{place}.tags", t.mapping(f"{place}.tags", entry.pop("tags", {})))
        detected = ("formatting", "ranking", "file_name", "ms_hub_url", "om_hub_url")
        t.lose_inner(place, [detail for detail in entry if detail not in detected])
        sources.append(source)
    return sources


def _data(t: Translation) -> None:
    sources = _sources(t, "dataset")
    t.put("data.train", sources, "dataset", "dataset_dir")
    if t.get("eval_dataset"):
        t.put("data.eval", _sources(t, "eval_dataset"), t.first("eval_dataset", "val_size"))
    else:
        t.put("data.eval_size", t.number("val_size"), "val_size")
    t.put("data.max_length", t.number("cutoff_len", 2048), "cutoff_len")
    if each := t.number("max_samples"):
        t.put("data.max_samples", each * len(sources), "max_samples")
        t.notes.append(
            f"max_samples took the first {each:,} rows of each data set; here the draw is at random."
        )
    if objectives.scores_replies(t):
        t.needless("the objective decides which tokens are scored", "train_on_prompt", "mask_history")
    elif t.flag("train_on_prompt") and t.flag("mask_history"):
        raise t.refusal("train_on_prompt and mask_history are both true. Keep one.")
    elif t.flag("train_on_prompt") or t.flag("mask_history"):
        t.put("data.train_on", "all" if t.flag("train_on_prompt") else "last")
    t.credit(
        "data.train_on", *(key for key in ("train_on_prompt", "mask_history") if key not in t.unnecessary)
    )
    if t.flag("disable_shuffling"):
        t.put("data.shuffle", False)
    t.credit("data.shuffle", "disable_shuffling")
    t.copy({"default_system": "data.system"})


def _layer_count(t: Translation) -> int:
    try:
        config = read_json(find_model(Model(name=str(t.get("model_name_or_path")))).folder / "config.json")
    except UserError as error:
        raise t.refusal(
            f"freeze_trainable_layers counts from the last layer, so the model is needed. {error}"
        ) from None
    config = config.get("text_config") or config
    if not (count := config.get("num_hidden_layers") or config.get("num_layers") or config.get("n_layer")):
        raise t.refusal(
            "The model's config has no number of layers. Use finetuning_type: full, then model.freeze."
        )
    return count


def _frozen(t: Translation) -> None:
    """Train the last N layers for a positive `freeze_trainable_layers`, and the first N for a negative one."""
    count = int(t.number("freeze_trainable_layers", 2))
    layers = range(_layer_count(t))[-count:] if count > 0 else range(-count)
    parts = ["" if name == "all" else f"*{name}" for name in listed(t.get("freeze_trainable_modules", "all"))]
    trained = [f"*.{layer}.{part}*" for layer in layers for part in parts]
    trained += listed(t.get("freeze_extra_modules"))
    keys = ("freeze_trainable_layers", "freeze_trainable_modules", "freeze_extra_modules")
    t.put("model.freeze", ["*", *(f"!{pattern}" for pattern in trained)], *keys)


def _one_adapter(t: Translation, key: str) -> str | None:
    """Return the adapter that a key names. Several are refused, since dropping any would change the model."""
    named = listed(t.get(key))
    if len(named) > 1:
        raise t.refusal(
            f"{key} names {len(named)} adapters, and only one can be loaded. Merge all but the last into the "
            "model with `llamafactory-cli export`, and name the result in the model's place."
        )
    return str(named[0]) if named else None


def _new_adapter(t: Translation) -> None:
    rank, targets = t.number("lora_rank", 8), listed(t.get("lora_target", "all"))
    t.put("lora.r", rank, "lora_rank")
    t.put("lora.alpha", t.number("lora_alpha", 2 * rank), "lora_alpha")
    t.copy({"lora_dropout": "lora.dropout"})
    if t.get("additional_target"):
        t.put("lora.modules_to_save", listed(t.get("additional_target")), "additional_target")
    every_linear = targets == ["all"]
    model = str(t.get("model_name_or_path"))
    adapters.put_targets(t, model, [] if every_linear else targets, every_linear, "lora_target")
    adapters.put_variant(t)


def _adapter(t: Translation) -> None:
    kind = t.choice("finetuning_type", ("lora", "full", "freeze"), "lora")
    t.put("lora", {} if kind == "lora" else False, "finetuning_type")
    if kind == "freeze":
        _frozen(t)
    start, keys = _one_adapter(t, "adapter_name_or_path"), ("adapter_name_or_path", "create_new_adapter")
    if kind != "lora":
        if start:
            raise t.refusal(
                f"finetuning_type: {kind} cannot start from an adapter. Merge {start} into the model, and name "
                "the result as model_name_or_path."
            )
        adapters.ignore_settings(t, "the file names no adapter")
        return
    if start and t.get("adapter_folder"):
        raise t.refusal("adapter_folder is not supported. Give that folder as adapter_name_or_path.")
    if start and not t.flag("create_new_adapter"):
        adapters.continue_adapter(t, start, *keys)
    else:
        _new_adapter(t)
        if start:
            adapters.start_from(t, start, keys[0])
            t.put("lora.fresh", True, keys[1])
        t.needless("the adapter is a new one already", keys[1])
    if (bits := t.number("quantization_bit")) in (4, 8):
        t.put("model.quantization", f"{bits}bit", "quantization_bit")
        if t.get("quantization_method") in ("bnb", "bitsandbytes"):
            t.credit("model.quantization", "quantization_method")
    t.lose("weights are quantized by bitsandbytes, to 4 or 8 bits", "quantization_bit", "quantization_method")


def _tokenizer(t: Translation) -> None:
    if tokens := listed(t.get("add_tokens")) + listed(t.get("add_special_tokens")):
        t.put("model.add_tokens", tokens, "add_tokens", "add_special_tokens")
    t.needless("embeddings grow when tokens are added", "resize_vocab")
    if t.get("template") == "chatml":
        t.put("model.chat_template", "chatml", "template")
    t.lose("the tokenizer's template is used; model.chat_template can name another model's", "template")
    if t.get("enable_thinking") is not None:
        t.put("model.template_args.enable_thinking", t.flag("enable_thinking"), "enable_thinking")


def _stage(t: Translation) -> str | None:
    if (given := str(t.get("stage")).lower()) in ("ppo", "grpo"):
        raise t.refuse_reinforcement(f"stage: {given}")
    return t.choice("stage", ("sft", "pt", "dpo", "kto", "rm"), "sft")


def _objective(t: Translation) -> None:
    stage = _stage(t)
    t.put("task", objectives.REWARD_TASK if stage == "rm" else "causal-lm", "stage")
    if stage == "kto":
        weights = {"kto_chosen_weight": "desirable_weight", "kto_rejected_weight": "undesirable_weight"}
        objectives.put(t, "kto", {"pref_beta": "beta", **weights}, "stage")
    elif stage == "dpo" and (loss := str(t.get("pref_loss")).lower()) in ("orpo", "simpo"):
        objectives.put(t, loss, {"simpo_gamma": "gamma"} if loss == "simpo" else {}, "stage", "pref_loss")
        t.put("objective.beta", t.number("pref_beta", 0.1), "pref_beta")
        if loss == "orpo":
            t.notes.append(
                "ORPO's cross-entropy includes the prompt here, as in TRL. LLaMA-Factory leaves it out."
            )
    elif stage == "dpo":
        options = {"pref_beta": "beta", "pref_ftx": "sft_weight", "dpo_label_smoothing": "label_smoothing"}
        objectives.put(t, "dpo", options, "stage")
        objectives.dpo_loss(t, "pref_loss")


def _reference(t: Translation) -> None:
    """Translate the reference model. Call it after `_adapter`."""
    if t.get("ref_model"):
        adapter = _one_adapter(t, "ref_model_adapters")
        key = "ref_model_adapters" if adapter else "ref_model"
        t.put("objective.reference.name", t.path(adapter or t.get(key)), key)
        t.lose("the reference's adapter is applied to the model that its own config names", "ref_model")
        bits = t.number("ref_model_quantization_bit")
        t.put(
            "objective.reference.quantization", f"{bits}bit" if bits else "none", "ref_model_quantization_bit"
        )
    elif t.job["lora"] is True:
        t.put("objective.reference.name", t.job["model"]["base"])
        t.notes.append(
            "The reference is the model without the adapter that is continued, as in LLaMA-Factory. "
            "For the model with it, remove objective.reference."
        )
    t.needless("the file has no ref_model", "ref_model_adapters", "ref_model_quantization_bit")


def translate(t: Translation) -> None:
    _objective(t)
    t.put("model.name", t.path(t.get("model_name_or_path")), "model_name_or_path")
    t.copy({"model_revision": "model.revision"})
    _adapter(t)
    if objectives.traits(t).uses_reference:
        _reference(t)
    _tokenizer(t)
    _data(t)
    packed = t.flag("packing", _stage(t) == "pt") or t.flag("neat_packing")
    shared.batch(t, "per_device_train_batch_size", 8, "packing", packed)
    t.put("train.epochs", t.number("num_train_epochs", 3), "num_train_epochs")
    t.put("train.learning_rate", 5e-5)
    shared.optimizer(t, "optim")
    shared.schedule(t, "lr_scheduler_type", "linear", warmup_ratio=0)
    shared.shared_keys(t)
