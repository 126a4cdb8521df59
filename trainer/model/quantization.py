"""Replacing one frozen matrix by its 4-bit or 8-bit form."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D


def matrix_of(module: Any) -> torch.Tensor:
    """As (outputs, inputs); GPT-2's layers store it the other way round."""
    return module.weight.data.T if isinstance(module, Conv1D) else module.weight.data


def quantized(module: Any, kind: str, dtype: torch.dtype) -> Any:
    """The weights must already be on their device."""
    import bitsandbytes as bnb

    weight = matrix_of(module).contiguous()
    outputs, inputs = weight.shape
    if kind == "4bit":
        # Stored as the compute type, the packed bits pass through sharding and its casts unchanged.
        options = {"compress_statistics": True, "quant_type": "nf4", "quant_storage": dtype}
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
        # It quantizes only on the way from the CPU.
        layer.weight = bnb.nn.Int8Params(weight.cpu(), requires_grad=False, has_fp16_weights=False).to(
            weight.device
        )
    layer.bias = module.bias
    return layer


def round_trip(module: nn.Module, kind: str, dtype: torch.dtype) -> None:
    """Gives a layer the values that training saw through quantization, in place."""
    import bitsandbytes as bnb

    module.to(dtype)
    weight = quantized(module, kind, dtype).weight
    if kind == "4bit":
        values = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    else:
        values = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    values = values.T if isinstance(module, Conv1D) else values
    module.weight = nn.Parameter(values.to(dtype).contiguous(), requires_grad=False)
