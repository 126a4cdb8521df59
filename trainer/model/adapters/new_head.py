"""Continuing a language model's adapter under another head, as a reward model does after a supervised run."""

from typing import Any

from peft import LoraConfig, get_peft_model_state_dict
from torch import Tensor

from shardrun.trainer.model.spec import ModelSpec

_OLD_HEAD = "lm_head"


def _changes_head(spec: ModelSpec) -> bool:
    return spec.files.adapter_config().get("task_type") == "CAUSAL_LM" and not spec.generates


def config_for_head(config: LoraConfig, spec: ModelSpec) -> LoraConfig:
    """Switches the adapter's config to this task, so that PEFT trains the new head and drops the old one."""
    if _changes_head(spec):
        config.task_type, config.ensure_weight_tying = spec.peft_type, False
        config.modules_to_save = [name for name in config.modules_to_save or () if name != _OLD_HEAD] or None
        if isinstance(tokens := config.trainable_token_indices, dict):
            config.trainable_token_indices = {
                name: tokens[name] for name in tokens if name != _OLD_HEAD
            } or None
    return config


def weights_for_head(saved: dict[str, Tensor], model: Any, spec: ModelSpec) -> dict[str, Tensor]:
    """The adapter's tensors without the old head's, and with the new head's starting values."""
    if not _changes_head(spec):
        return saved
    heads = model.active_peft_config.modules_to_save
    own = get_peft_model_state_dict(model, save_embedding_layers=False)
    new = {name: values for name, values in own.items() if name.split(".")[-2] in heads}
    return new | {name: values for name, values in saved.items() if _OLD_HEAD not in name.split(".")}
