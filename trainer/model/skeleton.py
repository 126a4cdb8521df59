"""Builds the model on the meta device, and finds the parts of a module tree that other code needs."""

import copy
from collections import Counter
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardrun.trainer.model.freezing import freeze
from shardrun.trainer.model.moe.experts import Experts, install_experts
from shardrun.trainer.model.projections import linear_layers, projections
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.model.towers import freeze_towers, remove_towers
from shardrun.trainer.util.errors import UserError, one_line


def empty_model(spec: ModelSpec, attention: str | None = None) -> Any:
    """The base model on the meta device, in fp32."""
    options = {"trust_remote_code": spec.settings.trust_remote_code, "attn_implementation": attention}
    remedy = "Check model.config." if spec.settings.config else "Check its config.json."
    try:
        with torch.device("meta"):
            auto_class = getattr(transformers, spec.auto_class)
            model = auto_class.from_config(copy.deepcopy(spec.config), dtype=torch.float32, **options)
    except Exception as error:  # A model's code can fail in any way on a config that makes no sense.
        if "Unrecognized configuration class" not in str(error):
            cause = one_line(error)
            raise UserError(
                f"Cannot build {spec.files.name} ({type(error).__name__}: {cause}). {remedy}"
            ) from None
        raise UserError(
            f"{spec.files.name} is a {spec.config.model_type} model, which cannot do {spec.purpose}. "
            "Set `task` to what it can do, or choose another model."
        ) from None
    if spec.settings.config and not (layers_of(model) and all(map(torch.numel, model.parameters()))):
        raise UserError(f"As configured, {spec.files.name} has no layers, or a size of 0. {remedy}")
    return model


def build_skeleton(spec: ModelSpec) -> nn.Module:
    """The whole model with its adapters, on the meta device. It needs no tokenizer."""
    model = empty_model(spec)
    if spec.lora or spec.files.adapter:
        from shardrun.trainer.model.adapters.lora import add_adapter

        with torch.device("meta"):
            model = add_adapter(model, spec, token_ids=(), new_modules=())
    if spec.rules.removes_towers:
        freeze_towers(base_of(model))
    if not spec.lora:
        freeze(model, spec)
    return model


def prepare_for_text(model: Any, spec: ModelSpec) -> int:
    """Removes the towers and installs `Experts`, after which the model cannot be exported. Returns the towers' size."""
    removed = remove_towers(base_of(model)) if spec.rules.removes_towers else 0
    install_experts(base_of(model))
    return removed


def base_of(model: Any) -> Any:
    """The transformers model, whether or not PEFT wraps it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The repeated transformer blocks, which are the units of loading, sharding and activation checkpointing."""
    layers: list[nn.Module] = []
    for child in model.children():
        blocks = isinstance(child, nn.ModuleList) and all(
            any(True for _ in block.children()) for block in child
        )
        layers += list(child.children()) if blocks else layers_of(child)
    return layers


def quantizable(model: nn.Module, spec: ModelSpec) -> list[str]:
    """The names of the frozen, untied `projections` and of the `Experts` inside the blocks."""
    inside = {module for layer in layers_of(model) for module in layer.modules()}
    linear = set((projections if spec.rules.only_projections else linear_layers)(base_of(model)).values())
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def can_quantize(module: Any) -> bool:
        if isinstance(module, Experts):
            return module.can_quantize and spec.rules.quantizes_experts
        is_linear = type(module) in (nn.Linear, Conv1D) and module in linear
        return is_linear and not module.weight.requires_grad and uses[id(module.weight)] == 1

    return [name for name, module in model.named_modules() if module in inside and can_quantize(module)]
