"""Adds a frozen layer's matmul to an adapter's output, so that their sum is rounded once.

A 16-bit result of the matmul lies on the grid of its dtype. An adapter's output is often smaller than half of that
grid's spacing, so adding it afterwards gives back the same number, and the update is lost. A matmul that accumulates
onto the adapter's output rounds only the sum, which is right on average however small the update is.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from shardrun.trainer.model.adapters.dora import base_matrix, int8_scales


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matmul of `x` is computed here."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _matrix(layer: Any, dtype: torch.dtype) -> Tensor:
    matrix = base_matrix(layer).to(dtype)
    return matrix.T if isinstance(layer, Conv1D) else matrix


def _int8_sum(added: Tensor, rows: Tensor, layer: Any) -> Tensor:
    """bitsandbytes' own steps, with the sum taken in fp32 where it would round the scaled integers."""
    from bitsandbytes.functional import int8_linear_matmul, int8_vectorwise_quant

    codes, scales, _ = int8_vectorwise_quant(rows.half())
    integers = int8_linear_matmul(codes, layer.weight.data)
    return torch.addcmul(added, integers * scales[:, None], int8_scales(layer) / 127**2)


def frozen_sum(added: Tensor, x: Tensor, layer: Any, dtype: torch.dtype) -> Tensor:
    """`added + x Wᵀ` in `dtype`, where W is the matrix of `layer`, which may be quantized. Nothing gets a gradient.

    `added` is (..., outputs) and x is (..., inputs). The result is not a view, so the model may change it in place.
    """
    result = added.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    flat, rows = result.view(-1, result.shape[-1]), x.detach().reshape(-1, x.shape[-1])
    if layer.weight.dtype == torch.int8:
        flat.copy_(_int8_sum(flat, rows, layer))
    else:
        flat.addmm_(rows.to(dtype), _matrix(layer, dtype).T)
    return result


class FrozenSum(torch.autograd.Function):
    """`frozen_sum`, with gradients for `added` and x."""

    @staticmethod
    def forward(ctx: Any, added: Tensor, x: Tensor, layer: Any, dtype: torch.dtype) -> Tensor:
        # The layer is kept and not its weight, since sharding frees that and gathers it again.
        ctx.layer = layer
        return frozen_sum(added, x, layer, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        to_x = gradient @ _matrix(ctx.layer, gradient.dtype) if ctx.needs_input_grad[1] else None
        return gradient, to_x, None, None
