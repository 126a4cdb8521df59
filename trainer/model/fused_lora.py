"""A LoRA layer as one autograd function, over a plain or a 4-bit frozen matrix, with or without dropout.

PEFT's layer casts its input to fp32 and back, and makes four more passes over tensors the size of the
output. Here the adapter's sums happen inside the matrix products.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from shardrun.trainer.model.dora import base_matrix, row_norms
from shardrun.trainer.model.products import product, uses_onednn


def _frozen_product(x: Tensor, weight: Tensor, quant_state: Any) -> Tensor:
    """`x Wᵀ`, (..., outputs), in a tensor that is not a view, so that the model may change it in place."""
    if quant_state is not None:
        from bitsandbytes import matmul_4bit

        return matmul_4bit(x, weight.data, quant_state)
    if uses_onednn(x, weight.T):
        return product(x, weight.T)
    result = x.new_empty(*x.shape[:-1], len(weight))
    torch.mm(x.view(-1, x.shape[-1]), weight.T, out=result.view(-1, len(weight)))
    return result


def frozen_matrix(weight: Tensor, quant_state: Any) -> Tensor:
    """The (outputs, inputs) matrix, dequantized if `quant_state` is not None."""
    if quant_state is None:
        return weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data.view(-1, 1), quant_state)


class LoraProduct(torch.autograd.Function):
    """`x Wᵀ + bias + scale (dropout(x) Aᵀ) Bᵀ`, computed in the dtype of W, with gradients for x, A and B.

    x is (..., inputs), W is (outputs, inputs), `down` is A (rank, inputs), and `up` is B (outputs, rank). With
    a `quant_state`, `weight` holds bitsandbytes' packed bits, and is dequantized again in the backward pass.

    Forward, with x flattened to (tokens, inputs):
    1. `narrow = scale dropout(x) Aᵀ`: (tokens, rank).
    2. `x Wᵀ`, to which `addmm_` adds `narrow Bᵀ` in place: (tokens, outputs).

    Backward, from the gradient G (tokens, outputs), with `mask` as dropout's 0 or 1 for each input:
    1. `to_narrow = G B scale / (1 - dropout)`: (tokens, rank).
    2. x gets `G W + mask * (to_narrow A)`, A gets `to_narrowᵀ (mask * x)`, and B gets `Gᵀ narrow`.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor, up: Tensor, weight: Tensor, quant_state: Any,
        bias: Tensor | None, scale: float, dropout: float,
    ) -> Tensor:  # fmt: skip
        dtype = weight.dtype if quant_state is None else quant_state.dtype
        x = x.to(dtype).contiguous()
        rows = x.view(-1, x.shape[-1])
        kept, mask = torch.native_dropout(rows, dropout, True) if dropout else (rows, None)
        narrow = (kept @ down.to(dtype).T).mul_(scale)
        result = _frozen_product(x, weight, quant_state)
        result.view(-1, len(up)).addmm_(narrow, up.to(dtype).T)
        # Save the parameters themselves, not views or casts: sharding frees them and gathers them again.
        # Save the input from before dropout, since sibling projections save that same tensor.
        ctx.save_for_backward(rows, mask, narrow, down, up, weight)
        ctx.quant_state, ctx.scale, ctx.shape = quant_state, scale / (1 - dropout), x.shape
        return result if bias is None else result.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, mask, narrow, down, up, weight = ctx.saved_tensors
        gradient = gradient.reshape(-1, gradient.shape[-1])
        to_narrow = (gradient @ up.to(rows.dtype)).mul_(ctx.scale)
        to_x = None
        if ctx.needs_input_grad[0]:
            to_x, down = product(gradient, frozen_matrix(weight, ctx.quant_state)), down.to(rows.dtype)
            to_x = to_x.addmm_(to_narrow, down) if mask is None else to_x.addcmul_(to_narrow @ down, mask)
            to_x = to_x.view(ctx.shape)
        to_down = to_narrow.T @ (rows if mask is None else rows * mask)
        return to_x, to_down, gradient.T @ narrow, None, None, None, None, None


class FusedLinear(lora.Linear):
    """PEFT's LoRA layer, which runs `LoraProduct` while `fused` is set.

    It falls back to PEFT's code for several, merged or disabled adapters, LoRA variants, trained biases and
    8-bit weights. DoRA alone is always computed here.
    """

    fused = True

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base, (name, *others) = self.base_layer, self.active_adapters
        special = others or self.merged or self.disable_adapters or self.lora_bias[name]
        if not special and self.use_dora.get(name):
            return self._dora(x, name)
        special = special or self.lora_variant
        quant_state = getattr(base, "quant_state", None)
        if not self.fused or special or (type(base) is not nn.Linear and quant_state is None):
            return super().forward(x, *args, **kwargs)
        bias = base.bias
        if bias is not None and bias.requires_grad:
            return super().forward(x, *args, **kwargs)
        dropout = getattr(self.lora_dropout[name], "p", 0.0) if self.training else 0.0
        down, up = self.lora_A[name].weight, self.lora_B[name].weight
        return LoraProduct.apply(x, down, up, base.weight, quant_state, bias, self.scaling[name], dropout)

    def _dora(self, x: Tensor, name: str) -> Tensor:
        """Like PEFT, it leaves the input of `W x` whole, and applies dropout to that of everything added to it."""
        base, down, up, scale = self.base_layer, self.lora_A[name], self.lora_B[name], self.scaling[name]
        result, kept = base(x), self.lora_dropout[name](x)
        frozen = result if kept is x else base(kept)
        frozen = frozen if base.bias is None else frozen - base.bias.to(result.dtype)
        adapted = up(down(kept.to(down.weight.dtype)) * scale).to(result.dtype)
        norms = row_norms(base_matrix(base), down.weight, up.weight, scale)
        # The factor is near 1, where 16 bits would round its changes away.
        change = (self.lora_magnitude_vector[name].weight / norms - 1).to(result.dtype)
        return result + adapted + change * (frozen + adapted)


def set_fused(model: nn.Module, fused: bool) -> None:
    """Makes the model's adapters run `LoraProduct`, or PEFT's own code."""
    for module in model.modules():
        if isinstance(module, FusedLinear):
            module.fused = fused
