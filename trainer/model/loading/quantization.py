"""Replaces a frozen linear layer by bitsandbytes' 4-bit or 8-bit one."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardrun.trainer.model.adapters.dora import base_matrix


def matrix_of(module: Any) -> torch.Tensor:
    """The layer's weight as (outputs, inputs). GPT-2's `Conv1D` stores it transposed."""
    return module.weight.data.T if isinstance(module, Conv1D) else module.weight.data


def quantized(module: Any, kind: str, dtype: torch.dtype, storage: torch.dtype | None = None) -> Any:
    """Builds the bitsandbytes replacement for a layer whose weights are already on their device.

    `storage` is the dtype that packed 4-bit weights are stored as. By default it is the compute dtype, `dtype`,
    which a backend that casts the whole model leaves alone.
    """
    import bitsandbytes as bnb

    weight = matrix_of(module).contiguous()
    outputs, inputs = weight.shape
    if kind == "4bit":
        options = {"compress_statistics": True, "quant_type": "nf4", "quant_storage": storage or dtype}
        layer = bnb.nn.Linear4bit(inputs, outputs, False, compute_dtype=dtype, device="meta", **options)
        layer.weight = bnb.nn.Params4bit(weight, requires_grad=False, module=layer, **options).to(
            weight.device
        )
        # On some CPUs an evaluation would repack the weights, and every later gradient would be wrong.
        layer.support_avx512bf16_for_cpu = False
    else:
        # With no threshold there are no outlier columns, which would depend on the micro-batch.
        layer = bnb.nn.Linear8bitLt(
            inputs, outputs, False, has_fp16_weights=False, threshold=0.0, device="meta"
        )
        # Int8Params quantizes only when it is moved from the CPU.
        layer.weight = bnb.nn.Int8Params(weight.cpu(), requires_grad=False, has_fp16_weights=False).to(
            weight.device
        )
    layer.bias = module.bias
    return layer


def as_stored(
    module: Any,
    packed: torch.Tensor,
    state: Any,
    dtype: torch.dtype,
    storage: torch.dtype,
    device: torch.device,
) -> Any:
    """Builds bitsandbytes' 4-bit layer around the packed bits and the `QuantState` that a checkpoint holds."""
    import bitsandbytes as bnb

    outputs, inputs = state.shape
    options = {"quant_type": state.quant_type, "compress_statistics": state.nested, "quant_storage": storage}
    layer = bnb.nn.Linear4bit(inputs, outputs, False, compute_dtype=dtype, device="meta", **options)
    state.dtype = dtype
    bits = packed.flatten().clone().view(storage)[:, None]
    layer.weight = bnb.nn.Params4bit.from_prequantized(
        bits, state.as_dict(packed=True), device=device, module=layer
    )
    layer.support_avx512bf16_for_cpu, layer.bias = False, module.bias
    return layer


def round_trip(module: nn.Module, kind: str, dtype: torch.dtype) -> None:
    """Quantizes and dequantizes a layer in place, which gives it the values that quantized training used."""
    values = base_matrix(quantized(module.to(dtype), kind, dtype))
    values = values.T if isinstance(module, Conv1D) else values
    module.weight = nn.Parameter(values.to(dtype).contiguous(), requires_grad=False)
