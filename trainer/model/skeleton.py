"""The model's module tree without its weights, and the parts of it that other code names."""

from __future__ import annotations

import copy
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardrun.trainer.config.errors import UserError

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Task


def empty_model(task: Task, attention: str | None = None) -> Any:
    """The base model on the meta device, in fp32."""
    if getattr(task.config, "quantization_config", None):
        raise UserError(
            f"{task.files.name} holds weights that are already quantized. "
            "Give the model that it was made from, with model.quantization=4bit or 8bit."
        )
    options = {"trust_remote_code": task.job.model.trust_remote_code, "attn_implementation": attention}
    try:
        with torch.device("meta"):
            auto_class = getattr(transformers, task.auto_class)
            return auto_class.from_config(copy.deepcopy(task.config), dtype=torch.float32, **options)
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise UserError(f"Cannot build {task.files.name}: {str(error).splitlines()[0]}") from None
        raise UserError(
            f"{task.files.name} is a {task.config.model_type} model, which cannot do {task.job.task}. "
            "Set `task` to what it can do, or choose another model."
        ) from None


def build_skeleton(task: Task) -> nn.Module:
    """What will be trained, on the meta device, with its adapters. It needs no tokenizer."""
    model = empty_model(task)
    if task.job.lora is None and task.files.adapter is None:
        return model
    from shardrun.trainer.model.adapters import add_adapter

    with torch.device("meta"):
        return add_adapter(model, task, token_ids=(), new_modules=())


def base_of(model: Any) -> Any:
    """The transformers model, whether or not PEFT wraps it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks: the units of loading, sharding and checkpointing."""
    layers: list[nn.Module] = []
    for child in model.children():
        blocks = isinstance(child, nn.ModuleList) and all(
            any(True for _ in block.children()) for block in child
        )
        layers += list(child.children()) if blocks else layers_of(child)
    return layers


def quantizable(model: nn.Module) -> list[str]:
    """The frozen matrices inside the blocks. Embeddings, heads and a mixture's experts stay as they are."""
    inside = {id(module) for layer in layers_of(model) for module in layer.modules()}
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return [
        name
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and id(module) in inside
        and not module.weight.requires_grad
        and uses[id(module.weight)] == 1
    ]
