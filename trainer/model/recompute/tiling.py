"""Running MLPs and norms on one tile of the sequence at a time (Bekman et al. 2025, arXiv:2506.13996).

Each tile is checkpointed by itself, so the MLP's wide tensors exist for one tile only, forward and backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardrun.trainer.model.kernels.rms_norm import FusedNorm
from shardrun.trainer.model.skeleton import layers_of

_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp")


def tileable(layer: nn.Module) -> list[nn.Module]:
    """The layer's MLPs and norms. A fused norm is left out, since it saves nothing but its input anyway."""
    return [
        child
        for name, child in layer.named_children()
        if name in _MLP_NAMES or (type(child).__name__.endswith("Norm") and not isinstance(child, FusedNorm))
    ]


class InTiles:
    """Stands for a module's `forward`, which must treat each token by itself. No parameter's name changes."""

    def __init__(self, forward: Callable[..., Any], tokens: int) -> None:
        self._forward, self._tokens = forward, tokens

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or args[0].dim() != 3:
            return self._forward(*args, **kwargs)
        tiles = args[0].split(self._tokens, dim=1)  # Of (batch, tokens, hidden_size).
        if torch.is_grad_enabled():
            results = [checkpoint(self._forward, tile, use_reentrant=False) for tile in tiles]
        else:
            results = list(map(self._forward, tiles))
        if len(results) == 1:
            return results[0]
        if isinstance(results[0], Tensor):
            return torch.cat(results, dim=1)
        # Some MoE layers also return their router's scores, which only the auxiliary loss would read.
        return torch.cat([first for first, *_ in results], dim=1), *[None] * (len(results[0]) - 1)


def tile_layers(model: nn.Module, tokens: int) -> None:
    """Makes every layer's MLPs and norms run in tiles of that many tokens."""
    for layer in layers_of(model):
        for module in tileable(layer):
            module.forward = InTiles(module.forward, tokens)


def tiled_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module.forward, InTiles)]
