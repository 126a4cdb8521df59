"""Translating an axolotl config. Keys that it leaves out take axolotl's defaults."""

import re
from typing import Any

from shardrun.launcher.importing import adapters, objectives
from shardrun.launcher.importing import trainer_arguments as shared
from shardrun.launcher.importing.translation import Translation, listed

_OWN_TEMPLATES = ("tokenizer_default", "tokenizer_default_fallback_chatml")
_WARMUP_RATIO, _MOST_WARMUP_STEPS = 0.03, 100
_FIELDS = {"field_messages": "messages", "field_tools": "tools", "field": "text", "text_column": "text"}
_REPLY_FIELDS = {
    "field_prompt": "prompt",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field_completion": "response",
    "field_label": "label",
}
# shardrun's readers detect these row formats and field names, so they need no translation.
_DETECTED_TYPES = ("chat_template", "completion", "pretrain", "sharegpt", "bradley_terry")
_MESSAGE_KEYS = ("message_field_role", "message_field_content")


def _columns(t: Translation, place: str, entry: dict[str, Any]) -> dict[str, Any]:
    columns = {role: entry.pop(key) for key, role in (_FIELDS | _REPLY_FIELDS).items() if key in entry}
    kind = entry.pop("type", "chat_template")
    if isinstance(kind, dict):
        kind = t.mapping(f"{place}.type", kind)
        if objectives.scores_replies(t):
            columns |= {role: kind.pop(key) for key, role in _REPLY_FIELDS.items() if key in kind}
        else:
            prompt = [kind.pop("field_instruction", "instruction"), *listed(kind.pop("field_input", None))]
            columns |= {"prompt": prompt, "response": kind.pop("field_output", "output")}
        t.lose_inner(f"{place}.type", kind, "rows are written out by the chat template")
    elif str(kind).partition(".")[0] not in _DETECTED_TYPES:
        t.lose_inner(place, ["type"], f"rows are written out by the chat template, not in the {kind} wording")
    return columns


def _sources(t: Translation, key: str) -> list[dict[str, Any]]:
    sources = []
    for index, given in enumerate(listed(t.get(key))):
        place = f"{key}.{index}"
        entry = t.mapping(place, {"path": given} if isinstance(given, str) else given)
        if "path" not in entry:
            raise t.refusal(f"{place} has no path. Add one.")
        path, files = entry.pop("path"), []
        if path in ("json", "csv", "parquet", "text", "arrow") or "ds_type" in entry:
            files = listed(entry.pop("data_files", None))
        details = {"subset": entry.pop("name", None), "revision": entry.pop("revision", None)}
        split, bracket, _ = str(entry.pop("split", "")).partition("[")
        if bracket:
            t.lose_inner(place, ["split"], "a slice is not kept; data.max_samples draws a random subset")
        details |= {"split": None if files else split, "columns": _columns(t, place, entry)}
        if entry.get("roles_to_train") == ["assistant"]:
            del entry["roles_to_train"]
        if entry.get("train_on_eos") == "turn":
            del entry["train_on_eos"]
        mappings = f"{place}.message_property_mappings"
        t.lose_unusual(mappings, t.mapping(mappings, entry.pop("message_property_mappings", {})))
        t.lose_unusual(place, {name: entry.pop(name) for name in _MESSAGE_KEYS if name in entry})
        t.lose_inner(place, [name for name in entry if name != "ds_type"])
        details = {name: value for name, value in details.items() if value}
        sources += [{"path": t.path(file, local=bool(files)), **details} for file in files or [path]]
    return sources


def _data(t: Translation) -> None:
    key = "datasets" if t.get("datasets") else "pretraining_dataset"
    t.put("data.train", _sources(t, key), key)
    if t.get("test_datasets"):
        t.put("data.eval", _sources(t, "test_datasets"), t.first("test_datasets", "val_set_size"))
    else:
        t.put("data.eval_size", t.number("val_set_size"), "val_set_size")
    t.put("data.max_length", t.number("sequence_len", 512), "sequence_len")
    t.copy({"default_system_message": "data.system"})
    if objectives.scores_replies(t):
        t.needless("the objective decides which tokens are scored", "train_on_inputs")
        return
    if key == "datasets" and t.get("excess_length_strategy", "drop") == "drop":
        t.notes.append(
            "axolotl drops a row that is longer than sequence_len. shardrun keeps the replies that fit, "
            "and `shardrun data` counts such rows."
        )
    if t.flag("train_on_inputs"):
        t.put("data.train_on", "all")
    t.credit("data.train_on", "train_on_inputs")


def _unfrozen(t: Translation) -> None:
    """Translate `unfrozen_parameters`: regular expressions that match the start of a name, with literal dots."""
    patterns = ["*"]
    for given in map(str, listed(t.get("unfrozen_parameters"))):
        name = re.sub(r"\[\d*:\d*\]$", "", given)
        if name != given:
            t.notes.append(f"unfrozen_parameters: {given} names some rows. Here the whole parameter trains.")
        patterns.append("!(?:" + name.replace(".", r"\.") + ").*")
    if patterns[1:]:
        t.put("model.freeze", patterns, "unfrozen_parameters")


def _adapter(t: Translation) -> None:
    adapter = t.choice("adapter", ("lora", "qlora"))
    t.put("lora", {"r": 8, "alpha": 16} if adapter else False, "adapter")
    if not adapter:
        _unfrozen(t)
        adapters.ignore_settings(t, "the file names no adapter")
    elif t.get("lora_model_dir"):
        adapters.continue_adapter(t, t.get("lora_model_dir"), "lora_model_dir")
    else:
        t.copy({f"lora_{name}": f"lora.{name}" for name in ("r", "alpha", "dropout", "modules_to_save")})
        keys = ("lora_target_modules", "lora_target_linear")
        adapters.put_targets(t, str(t.get("base_model")), t.get(keys[0]), t.flag(keys[1]), *keys)
        adapters.put_variant(t)
    shared.quantization(t)
    if adapter == "qlora":
        t.put("model.quantization", "4bit")


def _tokenizer(t: Translation) -> None:
    t.copy({"tokens": "model.add_tokens", "chat_template_kwargs": "model.template_args"})
    if t.get("chat_template_jinja") and t.get("chat_template", "jinja") == "jinja":
        shared.template_text(t, "chat_template_jinja")
    t.needless("chat_template overrides it", "chat_template_jinja")
    named = t.get("chat_template")
    if named == "chatml":
        t.put("model.chat_template", "chatml", "chat_template")
    elif named in _OWN_TEMPLATES or "chat_template_jinja" in t.carried:
        t.credit("model.chat_template", "chat_template")
    t.lose("the tokenizer's template is used; model.chat_template can name another model's", "chat_template")
    if set(t.mapping("special_tokens", t.get("special_tokens", {}))) == {"pad_token"}:
        t.needless("no pad token is needed", "special_tokens")
    t.lose("the tokenizer's are kept; model.add_tokens adds new ones", "special_tokens")


def _default_warmup(t: Translation) -> None:
    """Apply axolotl's cap on its default warm-up. That is possible only if the file gives `max_steps`."""
    is_given = t.get("warmup_steps") is not None or t.get("warmup_ratio") is not None
    if is_given or not t.job["train"]["warmup_ratio"]:
        return
    if (steps := t.number("max_steps")) > 0:
        del t.job["train"]["warmup_ratio"]
        t.put("train.warmup_steps", min(int(_WARMUP_RATIO * steps), _MOST_WARMUP_STEPS))
    else:
        t.notes.append(
            f"axolotl warms up for at most {_MOST_WARMUP_STEPS} steps. If the run has over "
            f"{int(_MOST_WARMUP_STEPS / _WARMUP_RATIO):,}, set train.warmup_steps={_MOST_WARMUP_STEPS}."
        )


def _objective(t: Translation) -> None:
    kind = str(t.get("rl")).lower() if t.flag("rl") else None
    if t.flag("process_reward_model"):
        raise t.refusal(
            "process_reward_model scores each step of a reply, which is not supported. Remove it."
        )
    beta = t.first("rl_beta", "dpo_beta", "orpo_alpha") if kind else ""
    if t.flag("reward_model"):
        t.put("task", objectives.REWARD_TASK, "reward_model")
    elif kind in ("dpo", "ipo", "true"):
        options = {beta: "beta", "dpo_label_smoothing": "label_smoothing", "rpo_alpha": "sft_weight"}
        objectives.put(t, "dpo", options, "rl")
        if kind == "ipo":
            t.put("objective.loss", "ipo")
        else:
            objectives.dpo_loss(t, "dpo_loss_type", "dpo_loss_weights")
    elif kind == "kto":
        weights = {f"kto_{name}": name for name in ("desirable_weight", "undesirable_weight")}
        objectives.put(t, "kto", {beta: "beta", **weights}, "rl")
    elif kind == "orpo":
        objectives.put(t, "orpo", {beta: "beta"}, "rl")
    elif kind == "simpo":
        objectives.simpo(t, beta, "rl")
    elif kind:
        raise t.refuse_reinforcement(f"rl: {kind}")
    if kind and "beta" in (inner := t.mapping("trl", t.get("trl", {}))):
        t.put("objective.beta", inner.pop("beta"), "trl")
        t.lose_inner("trl", inner)


def translate(t: Translation) -> None:
    _objective(t)
    t.put("model.name", t.path(t.get("base_model")), "base_model")
    t.copy({"revision_of_model": "model.revision", "overrides_of_model_config": "model.config"})
    _adapter(t)
    _tokenizer(t)
    _data(t)
    if t.get("batch_size") and not t.get("gradient_accumulation_steps"):
        size_key = t.first("batch_size", "micro_batch_size")
    else:
        size_key = "micro_batch_size"
    shared.batch(t, size_key, 1, "sample_packing", t.flag("sample_packing"))
    t.put("train.epochs", t.number("num_epochs", 1), "num_epochs")
    shared.optimizer(t, "optimizer")
    shared.schedule(t, "lr_scheduler", "cosine", _WARMUP_RATIO)
    _default_warmup(t)
    for key, target in (("evals_per_epoch", "eval.every"), ("saves_per_epoch", "checkpoint.every")):
        if target == "eval.every" and not shared.scores_rows(t):
            t.needless("no rows are held out to score", key)
        elif t.number(key) == 1:
            t.put(target, "epoch", key)
        t.lose(f"{target} takes steps or `epoch`, and keeps its default", key)
    t.copy({"wandb_name": "name"})
    trackers = {
        "tensorboard": t.flag("use_tensorboard"),
        "wandb": t.flag("use_wandb", bool(t.get("wandb_project"))),
        "mlflow": t.flag("use_mlflow", bool(t.get("mlflow_experiment_name"))),
    }
    if asked := [name for name, is_on in trackers.items() if is_on]:
        t.put("report_to", asked)
    t.credit("report_to", "use_tensorboard", "use_wandb", "use_mlflow")
    for key in (
        "wandb_project",
        "wandb_entity",
        "wandb_mode",
        "mlflow_tracking_uri",
        "mlflow_experiment_name",
    ):
        t.lose(f"set the variable {key.upper()}", key)
    shared.shared_keys(t)
