"""Checks each fused kernel's values and gradients against its fp32 formula, on the device that will run it.

A check runs before the model is sharded and needs no other rank. It is the kernel's first use, so a missing
compiler or a broken library fails here too. Each returns why the kernel must not be used, or None.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardrun.trainer.batching.packing import Packing, PrefixNode
from shardrun.trainer.model.kernels import attention
from shardrun.trainer.model.kernels.fused_modules import GateKernel, NormKernel, gated_activation, rms_norm
from shardrun.trainer.model.kernels.head import CrossEntropyKernel, LogitRule, head_loss
from shardrun.trainer.model.loading.quantization import quantized
from shardrun.trainer.model.moe.grouped_matmul import Groups, StackProduct

log = logging.getLogger(__name__)

_ROWS = 19
# The largest `relative_error` that passes, by compute dtype.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The L2 norm of the difference, relative to the norm of `expected`."""
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))


@dataclass(frozen=True)
class KernelChecks:
    """One check for each fused kernel, on small random inputs of one device and compute dtype."""

    device: torch.device
    dtype: torch.dtype
    tf32: bool = False

    def _random(self, *shape: int, scale: float = 1.0) -> Tensor:
        generator = torch.Generator().manual_seed(sum(shape))
        return (torch.randn(shape, generator=generator) * scale).to(self.device, self.dtype)

    def _run(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """The function's value and its gradients. Every call draws the same dropout masks."""
        inputs = [tensor.clone().requires_grad_() for tensor in inputs]
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices, device_type=self.device.type), torch.enable_grad():
            torch.manual_seed(0)
            value = function(*inputs)
        weights = self._random(1, *value.shape)[0].to(value.dtype)
        return [value.detach().clone(), *torch.autograd.grad(value, inputs, weights)]

    def _compare(
        self, fused: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Tensor
    ) -> str | None:
        try:
            found = self._run(fused, inputs)
        except Exception as error:  # A kernel is compiled at its first use, which can fail in any way.
            log.info("A kernel failed its check", exc_info=True)
            return f"it failed with {type(error).__name__}: {first_line(error)}"
        expected = self._run(plain, [tensor.float() for tensor in inputs])
        tolerance = max(_TOLERANCE[self.dtype], _TOLERANCE[torch.float16] * self.tf32)
        for index, pair in enumerate(zip(found, expected, strict=True)):
            if not (difference := relative_error(*pair)) <= tolerance:
                return f"its {'gradients' if index else 'values'} are off by {difference:.2%}"
        return None

    def rms_norm(self, kernel: NormKernel, size: int, epsilon: float, offset: float) -> str | None:
        return self._compare(
            lambda x, weight: kernel(x, weight, epsilon, offset),
            lambda x, weight: rms_norm(x, weight, epsilon, offset),
            self._random(1, _ROWS, size, scale=3),
            self._random(size),
        )

    def gated_activation(self, kernel: GateKernel, size: int, activation: str) -> str | None:
        return self._compare(
            lambda gate, up: kernel(gate, up, activation),
            lambda gate, up: gated_activation(gate, up, activation),
            *self._random(2, _ROWS, size, scale=2),
        )

    def cross_entropy(self, kernel: CrossEntropyKernel, vocabulary: int, rule: LogitRule) -> str | None:
        targets = torch.linspace(0, vocabulary - 1, _ROWS, device=self.device).long()

        def plain(hidden: Tensor, weight: Tensor) -> Tensor:
            logits = hidden @ weight.T * rule.scale
            logits = torch.tanh(logits / rule.softcap) * rule.softcap if rule.softcap else logits
            return functional.cross_entropy(logits, targets, reduction="sum")

        return self._compare(
            lambda hidden, weight: head_loss(hidden, weight, None, targets, rule, kernel)[0],
            plain,
            self._random(_ROWS, 16),
            self._random(vocabulary, 16, scale=0.4),
        )

    def lora(self, four_bit: bool, dropout: float) -> str | None:
        from shardrun.trainer.model.kernels.fused_lora import LoraProduct

        layer: Any = nn.Linear(128, 64, bias=False, device="meta")
        layer.weight = nn.Parameter(self._random(64, 128, scale=0.1), requires_grad=False)
        layer, bias = quantized(layer, "4bit", self.dtype) if four_bit else layer, self._random(64)
        quant_state = layer.quant_state if four_bit else None

        def plain(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
            kept = functional.dropout(torch.ones_like(x, dtype=self.dtype), dropout) != 0
            return layer(x.to(self.dtype)) + bias + 2 * (x * kept / (1 - dropout)) @ down.T @ up.T

        return self._compare(
            lambda *inputs: LoraProduct.apply(*inputs, layer.weight, quant_state, bias, 2.0, dropout),
            plain,
            self._random(_ROWS, 128),
            self._random(8, 128, scale=0.1),
            self._random(64, 8, scale=0.3),
        )

    def grouped_product(self) -> str | None:
        counts = torch.tensor([5, 0, 13, 1], device=self.device)

        def product(rows: Tensor, stack: Tensor, grouped: bool) -> Tensor:
            return StackProduct.apply(rows, stack, None, Groups(counts, grouped), True)

        rows, stack = self._random(_ROWS, 64), self._random(4, 8, 64, scale=0.1)
        return self._compare(partial(product, grouped=True), partial(product, grouped=False), rows, stack)

    def flash_attention(
        self, head_size: int, windowed: bool, softcap: float | None, sinks: bool = False
    ) -> str | None:
        options = attention.AttentionOptions(
            head_size**-0.5, 0.0, 7 if windowed else None, softcap, self._random(4) if sinks else None
        )
        kernel = attention.varlen_kernel(options, attention.flash_attn_works())
        if kernel is None:
            return "only the flash-attn package can soft-cap the scores"
        packing = Packing([PrefixNode(20, (3, 30)), PrefixNode(0, (6,))], "eager")
        packing.device = self.device
        return self._compare(
            partial(attention.varlen_attention, kernel, packing, options=options),
            partial(attention.piecewise_attention, packing, options=options),
            *self._random(59, 8, head_size).split([4, 2, 2], dim=1),
        )
