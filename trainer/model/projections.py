"""Tells a model's projections, which are adapted and quantized, from the other linear layers, which are not."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardrun.trainer.model.mixtures import router_paths
from shardrun.trainer.model.recurrent import is_mamba
from shardrun.trainer.model.towers import tower_paths

_FEWEST_INPUTS = 8


def is_read_directly(model: nn.Module, path: str) -> bool:
    """Whether the owner of the layer at `path` reads its weight, and so would skip an adapter or misread packed bits.

    Mamba's fused kernels do that with every projection but the first.
    """
    owner, _, name = path.removesuffix(".base_layer").rpartition(".")
    return is_mamba(model.get_submodule(owner)) and name != "in_proj"


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """Every linear layer of a Transformers model but its output head, by path."""
    head = model.get_output_embeddings()
    return {
        path: m for path, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head
    }


def projections(model: Any) -> dict[str, nn.Module]:
    """Those outside the towers and the routers that are called, and are more than a small table of coefficients."""
    skipped = (*router_paths(model), *tower_paths(model))
    return {
        path: module
        for path, module in linear_layers(model).items()
        if not f"{path}.".startswith(skipped)
        and not is_read_directly(model, path)
        and getattr(module, "in_features", _FEWEST_INPUTS) >= _FEWEST_INPUTS
    }
