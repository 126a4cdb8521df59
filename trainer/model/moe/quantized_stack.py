"""A stack of experts' matrices in 4 or 8 bits, which is dequantized a few experts at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BLOCK = 64
"""The weights that share one NF4 scale. An expert's matrix must hold a whole number of blocks."""
_SCALES_IN_A_BLOCK = 256


def experts_at_a_time(expert_elements: int, device_kind: str) -> int:
    """How many experts are dequantized together: enough to keep a GPU busy, or to stay in a CPU's cache."""
    return max(1, (2**20 if device_kind == "cpu" else 2**26) // expert_elements)


@dataclass(frozen=True)
class QuantizedStack:
    """All that is needed to read a quantized stack, apart from its packed bits, which a backend may shard.

    In 4 bits it has the values of bitsandbytes' NF4 with double quantization, applied to the whole stack. In 8
    bits each row has one scale.
    """

    shape: torch.Size
    """(experts, rows, columns)."""
    scales: Tensor
    scales_state: Any = None
    """In 4 bits, bitsandbytes' state of the scales, which are themselves quantized after subtracting `offset`."""
    offset: Tensor | None = None

    @classmethod
    def of(cls, values: Tensor, kind: str, storage: torch.dtype) -> tuple[Tensor, "QuantizedStack"]:
        """Quantizes a stack, one expert at a time. Returns the packed bits, as `storage` in 4 bits, and the rest."""
        from bitsandbytes import functional

        if kind == "8bit":
            scales = torch.stack([each.abs().amax(-1, keepdim=True) for each in values]).float() / 127
            rounded = (each / scale.clamp(min=1e-30) for each, scale in zip(values, scales, strict=True))
            return torch.stack([each.round_().to(torch.int8) for each in rounded]), cls(values.shape, scales)
        packed = values.new_empty((len(values), values[0].numel() // 2), dtype=torch.uint8)
        scales = values.new_empty((len(values), values[0].numel() // BLOCK), dtype=torch.float32)
        for expert, matrix in enumerate(values):
            bits, state = functional.quantize_4bit(matrix.contiguous(), blocksize=BLOCK, quant_type="nf4")
            packed[expert], scales[expert] = bits.flatten(), state.absmax
        offset = scales.mean()
        scales, state = functional.quantize_blockwise(scales.flatten() - offset, blocksize=_SCALES_IN_A_BLOCK)
        return packed.view(storage), cls(values.shape, scales, state, offset)

    def parts(
        self, packed: Tensor, dtype: torch.dtype, bounds: list[int] | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Dequantizes a few experts at a time. Yields the first one's index, and their (few, rows, columns) matrices.

        `bounds` are the offsets of each expert's tokens. If they are given, experts without tokens are skipped.
        """
        from bitsandbytes import functional

        count, few = self.shape[0], experts_at_a_time(self.shape[1:].numel(), packed.device.type)
        scales = self.scales
        if self.scales_state is not None:
            scales = (functional.dequantize_blockwise(scales, self.scales_state) + self.offset).view(
                count, -1
            )
        for first in range(0, count, few):
            last = min(first + few, count)
            if bounds and bounds[first] == bounds[last]:
                continue
            if self.scales_state is None:
                yield first, (packed[first:last] * scales[first:last]).to(dtype)
                continue
            absmax = scales[first:last].flatten()
            state = functional.QuantState(
                absmax, torch.Size((len(absmax), BLOCK)), blocksize=BLOCK, quant_type="nf4", dtype=dtype
            )
            bits = packed.detach()[first:last].view(torch.uint8).view(-1, 1)
            yield first, functional.dequantize_4bit(bits, state).view(-1, *self.shape[1:])


def round_trip_stack(values: Tensor, kind: str) -> Tensor:
    """The values that a stack has once it has been quantized."""
    packed, stack = QuantizedStack.of(values, kind, torch.uint8)
    return torch.cat([matrices for _, matrices in stack.parts(packed, values.dtype)])
