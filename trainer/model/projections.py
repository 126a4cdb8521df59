"""Tells a model's projections, which are adapted and quantized, from the other linear layers, which are not."""

import copy
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardrun.trainer.model.moe.layout import router_paths
from shardrun.trainer.model.recurrent import is_mamba
from shardrun.trainer.model.towers import encoder_tower_paths, tower_paths

_FEWEST_INPUTS = 8
_PROBE = 16


def is_read_directly(model: nn.Module, path: str) -> bool:
    """Whether the layer's parent reads its weight without calling it, as Mamba does. It would skip an adapter."""
    owner, _, name = path.removesuffix(".base_layer").rpartition(".")
    return is_mamba(model.get_submodule(owner)) and name != "in_proj"


def has_own_matmul(layer: nn.Module) -> bool:
    """Whether a subclass of `Linear` computes something else than `x Wᵀ + b`, so that no adapter merges into it.

    A copy of it is tried with small weights.
    """
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return False
    if type(layer).__module__.startswith("bitsandbytes."):
        return False
    with torch.device("cpu"), torch.no_grad():
        x, weight, bias = torch.randn(3, _PROBE, _PROBE, generator=torch.Generator().manual_seed(0))
        small = copy.copy(layer)
        own = {"weight": weight, "bias": None if layer.bias is None else bias[0]}
        vars(small).update(_parameters=layer._parameters | own, in_features=_PROBE, out_features=_PROBE)
        try:
            found = small.forward(x[None])
        except Exception:  # A model's own code, on weights of a size that it does not expect.
            return True
        wanted = nn.functional.linear(x[None], weight, own["bias"])
    return not (
        torch.is_tensor(found)
        and found.shape == wanted.shape
        and torch.allclose(found.float(), wanted, atol=0.1)
    )


def left_alone(model: Any) -> dict[str, nn.Module]:
    """The linear layers that get no adapter: those that are no plain matmul, and those in an encoder's towers."""
    idle = encoder_tower_paths(model)
    return {
        path: m
        for path, m in linear_layers(model).items()
        if f"{path}.".startswith(idle) or has_own_matmul(m)
    }


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """Every linear layer of a Transformers model but its output head, by path."""
    head = model.get_output_embeddings()
    return {
        path: m for path, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head
    }


def projections(model: Any) -> dict[str, nn.Module]:
    """The linear layers to adapt and quantize: all but the towers', the routers', and those that are tiny or never
    called.
    """
    skipped = (*router_paths(model), *tower_paths(model))
    return {
        path: module
        for path, module in linear_layers(model).items()
        if not f"{path}.".startswith(skipped)
        and not is_read_directly(model, path)
        and getattr(module, "in_features", _FEWEST_INPUTS) >= _FEWEST_INPUTS
    }
