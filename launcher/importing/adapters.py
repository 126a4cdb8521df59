"""Translates the other tools' PEFT settings: an adapter to start from, or the targets of a new adapter."""

import math
from pathlib import Path
from typing import Any

from shardrun.launcher.importing.translation import Translation, listed
from shardrun.trainer.config.job import Lora
from shardrun.trainer.config.patterns import is_name
from shardrun.trainer.run.files import read_json

ALL_LINEAR = "all-linear"

_RSLORA, _DORA = ("use_rslora", "peft_use_rslora"), ("use_dora", "peft_use_dora")
_EXPERT_MODULES = {"gate_proj", "up_proj", "gate_up_proj", "down_proj", "w1", "w2", "w3"}


def ignore_settings(t: Translation, reason: str) -> None:
    """Mark the LoRA keys as unnecessary in a file that creates no adapter. The file's own tool ignores them too."""
    own = [key for key in t.source if key.startswith("lora_") and "kernel" not in key]
    t.needless(reason, *own, *_RSLORA, *_DORA, "additional_target")


def start_from(t: Translation, path: Any, *keys: str) -> None:
    """Make the adapter at `path` the job's model, on top of the base model that the file names."""
    model = t.job["model"]
    model["base"] = model.pop("name")
    t.carried = {key: "model.base" if to == "model.name" else to for key, to in t.carried.items()}
    if model.pop("revision", None):
        t.withdraw(
            "model.revision", "it would be taken for the adapter's; give model.base a folder of that revision"
        )
    t.put("model.name", t.path(path), *keys)


def continue_adapter(t: Translation, path: Any, *keys: str) -> None:
    """Train the adapter at `path` further. It keeps its own settings, so the job gets none of the file's."""
    start_from(t, path, *keys)
    t.job["lora"] = True
    ignore_settings(t, "an adapter that is continued keeps its own settings")


def _module_names(value: Any) -> list[str]:
    """Translate PEFT's `target_modules`. PEFT reads a single string as a regular expression, even if it has commas."""
    if isinstance(value, str) and not all(map(is_name, listed(value))):
        return [f"(?:{value})"]
    return [str(name) for name in listed(value)]


def _config_at_hand(name: str) -> dict[str, Any]:
    """Return the model's config from its folder or the Hub's cache, or nothing. An import needs no network."""
    from huggingface_hub import errors, try_to_load_from_cache

    if (folder := Path(name).expanduser()).is_dir():
        return read_json(folder / "config.json")
    try:
        cached = try_to_load_from_cache(name, "config.json")
    except errors.HFValidationError:
        return {}
    return read_json(Path(cached)) if isinstance(cached, str) else {}


def _stores_experts_as_modules(config: dict[str, Any]) -> bool:
    """Return whether the checkpoint stores each expert as a module. PEFT's target names then match the experts too."""
    text = config.get("text_config") or config
    if not any("experts" in key and value for key, value in text.items()):
        return False
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    mappings = (get_checkpoint_conversion_mapping(each.get("model_type", "")) for each in (config, text))
    steps = [step for mapping in mappings for step in mapping or ()]
    return any("experts.*." in pattern for step in steps for pattern in step.source_patterns)


def _adapt_experts(t: Translation) -> None:
    """Give each expert an adapter of the full rank, as PEFT does."""
    lora = t.job["lora"]
    if any(map(t.flag, _DORA)):
        raise t.refusal("PEFT has no DoRA for experts. Remove DoRA, or the experts from the targets.")
    if lora.pop("dropout", None):
        t.withdraw("lora.dropout", "PEFT has no dropout for experts, so the adapter has none")
    t.put("lora.expert_rank", lora["r"])


def put_targets(t: Translation, model: str, modules: Any, every_linear: bool, *keys: str) -> None:
    """Set `lora.targets`. The experts of an MoE model are included only if the file's tool would adapt them.

    `model` is the base model as the file names it, and `modules` is PEFT's `target_modules`. `every_linear` means that
    the tool adds all linear layers itself. Its list never includes stacked experts.
    """
    names = _module_names(modules)
    parameters = [str(name) for name in listed(t.get("lora_target_parameters"))]
    stacks = [name for name in parameters if "experts" in name.split(".")]
    if not (names or every_linear or stacks):
        t.notes.append(
            "With no lora_target_modules, PEFT adapts only a few projections; this job adapts all."
        )
        every_linear = True
    targets = list(dict.fromkeys([ALL_LINEAR, *names] if every_linear else names))
    # A glob selects that one matrix of the experts, where a plain name would select them all.
    targets += [f"*{name}" if name.startswith("model.") else f"*.{name}" for name in stacks]
    t.put("lora.targets", ALL_LINEAR if targets == [ALL_LINEAR] else targets, *keys)
    if stacks:
        t.credit("lora.targets", "lora_target_parameters")
        others = [name for name in parameters if name not in stacks]
        t.lose_inner(
            "lora_target_parameters", others, "the only parameters that can be adapted are the experts'"
        )
        if ALL_LINEAR in targets and len({name.rpartition(".")[2] for name in stacks}) == 1:
            t.notes.append(
                f"With all-linear, every matrix of the experts is adapted, and not only {stacks[0]}."
            )
        _adapt_experts(t)
        return
    t.lose("the only parameters that can be adapted are the experts'", "lora_target_parameters")
    may_mean_experts = any(
        name == ALL_LINEAR or not is_name(name) or name.rpartition(".")[2] in _EXPERT_MODULES
        for name in names
    )
    config = _config_at_hand(model)
    if may_mean_experts and not config:
        t.notes.append(
            "If the model is a mixture of experts, PEFT may adapt each expert at the whole rank. "
            f"Set lora.expert_rank={t.job['lora']['r']} for that, or 0 to leave them alone."
        )
    elif may_mean_experts and _stores_experts_as_modules(config):
        _adapt_experts(t)
    elif (may_mean_experts or every_linear) and (not config or "experts" in str(config)):
        t.put("lora.expert_rank", 0)


def put_variant(t: Translation) -> None:
    """Translate rsLoRA and DoRA. If both are on, the job uses DoRA and multiplies alpha by sqrt(r)."""
    lora = t.job["lora"]
    is_rslora, is_dora = any(map(t.flag, _RSLORA)), any(map(t.flag, _DORA))
    if is_rslora or is_dora:
        t.put("lora.variant", "dora" if is_dora else "rslora")
    t.credit("lora.variant", *_RSLORA, *_DORA)
    if is_rslora and is_dora:
        rank, alpha = (lora.get(key, Lora.model_fields[key].default) for key in ("r", "alpha"))
        if not all(isinstance(value, int | float) and value > 0 for value in (rank, alpha)):
            raise t.refusal(
                f"LoRA's rank and alpha should be numbers above zero, not {rank!r} and {alpha!r}."
            )
        lora["alpha"] = round(alpha * math.sqrt(rank), 6)
        t.credit("lora.alpha", *_RSLORA)
        t.notes.append(f"lora.alpha is {alpha} x sqrt({rank}), which gives the adapters rsLoRA's scale.")
