"""Multiplies each token by its own expert's matrix. The tokens are the rows of one tensor, sorted by expert."""

from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardrun.trainer.model.quantized_stack import QuantizedStack

ALIGNMENT = 16
"""The bytes that a grouped product needs each matrix's address and strides to be a multiple of."""


@cache
def _has_grouped_product(device: torch.device) -> bool:
    return device.type == "cpu" or (
        device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _is_aligned(tensor: Tensor) -> bool:
    sizes = (*tensor.shape[-1:], *(stride for stride in tensor.stride() if stride != 1))
    return all(size * tensor.element_size() % ALIGNMENT == 0 for size in sizes) and (
        tensor.data_ptr() % ALIGNMENT == 0
    )


class Groups:
    """Says which rows belong to which expert, and multiplies accordingly.

    With `grouped`, a product is one call of torch's `grouped_mm` where the device and the shapes allow. Otherwise
    it is a loop over the experts, which waits for the device once.
    """

    def __init__(self, counts: Tensor, grouped: bool) -> None:
        self.counts = counts
        """(experts,): each one's number of rows."""
        self._ends = counts.cumsum(0, dtype=torch.int32)
        self._grouped = grouped and _has_grouped_product(counts.device)

    @cached_property
    def bounds(self) -> list[int]:
        """Where each expert's rows start, and where the last one's end."""
        return [0, *self._ends.tolist()]

    def product(self, rows: Tensor, matrices: Tensor, first: int = 0) -> Tensor:
        """(rows, inputs) times (experts, inputs, outputs) gives (rows, outputs), for the experts from `first` on."""
        last = first + len(matrices)
        if self._grouped and len(matrices) > 1 and _is_aligned(rows) and _is_aligned(matrices):
            ends = self._ends[first:last] - (self.bounds[first] if first else 0)
            return functional.grouped_mm(rows, matrices, offs=ends)
        result = rows.new_empty(len(rows), matrices.shape[-1])
        bounds = [bound - self.bounds[first] for bound in self.bounds[first : last + 1]]
        for matrix, (start, end) in zip(matrices, pairwise(bounds), strict=True):
            if start < end:
                torch.mm(rows[start:end], matrix, out=result[start:end])
        return result

    def outer_product(self, left: Tensor, right: Tensor) -> Tensor:
        """Each expert's `leftᵀ right` over its own rows: (rows, a) and (rows, b) give (experts, a, b)."""
        if self._grouped and _is_aligned(left) and _is_aligned(right):
            result = functional.grouped_mm(left.T, right, offs=self._ends)
            # A GPU's kernel may leave the result of an expert without rows unwritten.
            return result if result.is_cpu else result.masked_fill_(self.counts[:, None, None] == 0, 0)
        return torch.stack([left[start:end].T @ right[start:end] for start, end in pairwise(self.bounds)])


def _times(
    rows: Tensor, stack: Tensor, quantized: QuantizedStack | None, groups: Groups, flip: bool
) -> Tensor:
    """Each row times its expert's matrix or, with `flip`, that matrix's transpose."""
    if quantized is None:
        matrices = stack.to(rows.dtype)
        return groups.product(rows, matrices.mT if flip else matrices)
    result = rows.new_empty(len(rows), quantized.shape[1 if flip else 2])
    for first, matrices in quantized.parts(stack, rows.dtype, groups.bounds):
        part = slice(groups.bounds[first], groups.bounds[first + len(matrices)])
        result[part] = groups.product(rows[part], matrices.mT if flip else matrices, first)
    return result


class StackProduct(torch.autograd.Function):
    """(rows, inputs) times a stack gives (rows, outputs), in the rows' dtype.

    The stack is (experts, inputs, outputs) or, with `flip`, (experts, outputs, inputs). If it is `quantized`, it
    holds packed bits, and is dequantized again in the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, stack: Tensor, quantized: QuantizedStack | None, groups: Groups, flip: bool
    ) -> Tensor:
        rows = rows.contiguous()
        # Save the parameter itself, not a view or a cast: sharding frees it and gathers it again.
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, stack)
        ctx.settings = quantized, groups, flip
        return _times(rows, stack, quantized, groups, flip)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, stack), (quantized, groups, flip) = ctx.saved_tensors, ctx.settings
        gradient, to_rows, to_stack = gradient.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            to_rows = _times(gradient, stack, quantized, groups, not flip)
        if ctx.needs_input_grad[1]:
            to_stack = groups.outer_product(gradient, rows) if flip else groups.outer_product(rows, gradient)
        return to_rows, to_stack, None, None, None
