"""Reads weights that a checkpoint stores quantized: by bitsandbytes, in FP8 or in MXFP4."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from shardrun.trainer.util.errors import UserError, missing_extra

_BNB_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_FP8_SCALES = ("_scale_inv", "_scale")
_ACTIVATION_SCALES = ("activation_scale", "input_scale", "input_scale_ub", "weight_format")


class StoredTensor(NamedTuple):
    """A tensor in a safetensors file. Its memory is given back once the result of `read` is dropped."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> Tensor:
        with safe_open(self.file, "pt") as tensors:
            return tensors.get_tensor(self.name)


class Deferred(NamedTuple):
    """A weight that must be computed from the checkpoint's tensors. That is put off until its layer is placed."""

    shape: tuple[int, ...]
    load: Callable[[torch.dtype], Tensor]
    packed: Callable[[], tuple[Tensor, Any]] | None = None
    """For bitsandbytes' 4 bits: gives the packed bits and their `QuantState`, which can be trained on as they are."""


def take_quantization(config: Any, name: str) -> dict[str, Any]:
    """Removes and returns a config's `quantization_config`. Raises `UserError` for a format that cannot be read."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    stored = dict(next(filter(None, found), {}))
    if stored and format_name(stored) is None:
        raise UserError(
            f"{name} holds weights that are already quantized with {stored.get('quant_method')}, and only "
            "bitsandbytes, FP8 and MXFP4 can be read. Give the model that it was made from, with "
            "model.quantization=4bit."
        )
    return stored


def bitsandbytes_kind(stored: Mapping[str, Any]) -> str | None:
    """Returns `4bit` or `8bit` for a checkpoint that bitsandbytes quantized, and otherwise None."""
    return next((kind for kind in ("4bit", "8bit") if stored.get(f"load_in_{kind}")), None)


def format_name(stored: Mapping[str, Any]) -> str | None:
    method = stored.get("quant_method")
    if kind := bitsandbytes_kind(stored):
        return f"bitsandbytes' {kind[0]} bits"
    if method in ("fp8", "fbgemm_fp8") or stored.get("format") == "float-quantized":
        return "FP8"
    return "MXFP4" if method == "mxfp4" else None


def _bnb_packed(weight: StoredTensor, state: Mapping[str, StoredTensor]) -> tuple[Tensor, Any]:
    try:
        from bitsandbytes.functional import QuantState
    except ImportError:
        raise missing_extra("bitsandbytes", "quantization", "A model that is stored in 4 bits") from None

    values = {key: part.read() for key, part in state.items()}
    return weight.read().flatten().view(torch.uint8)[:, None], QuantState.from_dict(
        values, torch.device("cpu")
    )


def _bnb_4bit(packed: Callable[[], tuple[Tensor, Any]], dtype: torch.dtype) -> Tensor:
    bits, state = packed()
    from bitsandbytes.functional import dequantize_4bit

    state.dtype = dtype
    return dequantize_4bit(bits, state)


def _bnb_8bit(weight: StoredTensor, scales: StoredTensor, dtype: torch.dtype) -> Tensor:
    return (weight.read() * (scales.read().float()[:, None] / 127)).to(dtype)


def _fp8(
    weight: StoredTensor, stored_scales: StoredTensor, block: list[int] | None, dtype: torch.dtype
) -> Tensor:
    """Each scale covers a block of a matrix, a row of it or all of it. The last blocks may be cut short."""
    values, scales = weight.read(), stored_scales.read()
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
    result, (rows, columns) = torch.empty(values.shape, dtype=dtype), values.shape[-2:]
    scales = scales.expand(*values.shape[:-2], -1, -1).reshape(-1, *scales.shape[-2:])
    for matrix, factors, target in zip(
        values.view(-1, rows, columns), scales, result.view(-1, rows, columns), strict=True
    ):
        for axis, size in enumerate((rows, columns)):
            if 1 < factors.shape[axis] < size:
                factors = factors.repeat_interleave(
                    block[axis] if block else size // factors.shape[axis], axis
                )
        target.copy_(matrix.float() * factors[:rows, :columns])
    return result


def _mxfp4(blocks: StoredTensor, scales: StoredTensor, dtype: torch.dtype) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks.read(), scales.read(), dtype=dtype, rows_per_chunk=2**18)


def _take_weight(
    name: str, tensors: dict[str, StoredTensor], stored: Mapping[str, Any]
) -> tuple[str, Deferred] | None:
    """If `name` is a quantized weight, removes it and its scales from `tensors`, and returns it under its own name."""
    weight = tensors[name]
    if state := next((end for end in _BNB_STATES if name + end in tensors), None):
        ends = (state, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
        parts = {end[1:]: tensors.pop(name + end) for end in ends if name + end in tensors}
        shape = json.loads(parts[state[1:]].read().numpy().tobytes())["shape"]
        packed = partial(_bnb_packed, tensors.pop(name), parts)
        return name, Deferred(tuple(shape), partial(_bnb_4bit, packed), packed)
    if weight.dtype == "I8" and (scales := tensors.pop(name.removesuffix("weight") + "SCB", None)):
        return name, Deferred(weight.shape, partial(_bnb_8bit, tensors.pop(name), scales))
    if name.endswith("_blocks") and (scales := tensors.pop(name.removesuffix("blocks") + "scales", None)):
        experts, outputs, groups, size = tensors.pop(name).shape
        shape = (experts, groups * size * 2, outputs)
        return name.removesuffix("_blocks"), Deferred(shape, partial(_mxfp4, weight, scales))
    if weight.dtype.startswith("F8_E4") or weight.dtype.startswith("F8_E5"):
        keys = [*(name + end for end in _FP8_SCALES), name.removesuffix("weight") + "scale"]
        if key := next((key for key in keys if key in tensors), None):
            load = partial(_fp8, tensors.pop(name), tensors.pop(key), stored.get("weight_block_size"))
            return name, Deferred(weight.shape, load)
    return None


def take_quantized(tensors: dict[str, StoredTensor], stored: Mapping[str, Any]) -> dict[str, Deferred]:
    """Removes the quantized weights and their scales from `tensors`, and returns them by their plain names."""
    found = dict(
        filter(None, (_take_weight(name, tensors, stored) for name in list(tensors) if name in tensors))
    )
    for name, tensor in list(tensors.items()):
        if name.endswith(_ACTIVATION_SCALES):  # Activations are not quantized here.
            del tensors[name]
        elif tensor.dtype.startswith("F8") or (tensor.dtype in ("I8", "U8") and name.endswith("weight")):
            raise UserError(
                f"{name} in {tensor.file} is quantized, and its scales are not where {format_name(stored)} keeps "
                "them. Give the model that this one was made from."
            )
    return found
