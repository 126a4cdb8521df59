"""The output head fused with the cross-entropy, in chunks of labels, so that the full logits never exist.

Everywhere here, `hidden` is (labels, hidden_size), the head's `weight` is (vocabulary, hidden_size), its `bias`
is (vocabulary,) and `targets` is (labels,). Only one chunk's logits, (chunk, vocabulary), are alive at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardrun.trainer.model.adapters.frozen_sum import compute_dtype
from shardrun.trainer.model.kernels.cpu_matmul import matmul

CrossEntropyKernel = Callable[[Tensor, Tensor, float | None, bool], Tensor]
"""A fused replacement for `_cross_entropy` that takes logits in the compute dtype."""


def loss_chunk_labels(vocabulary: int, device_kind: str, fused: bool) -> int:
    """The number of labels in one chunk of logits. A fused loss needs no fp32 copy, so it takes twice as many."""
    if device_kind == "cpu":
        return max(64, 2**24 // vocabulary)
    return max(256, (2**28 if fused else 2**27) // vocabulary)


class LogitRule(NamedTuple):
    """What a model does to its logits after the head: multiply them by `scale`, then soft-cap them with tanh."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        text = config.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return cls(
            scale * (getattr(text, "lm_head_multiplier", None) or 1.0),
            getattr(text, "final_logit_softcapping", None),
        )

    def apply(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


def _cross_entropy(logits: Tensor, targets: Tensor, softcap: float | None, training: bool) -> Tensor:
    """Each row's loss, (chunk,), from fp32 logits (chunk, vocabulary), which it overwrites.

    With `training`, the logits are left holding the loss's gradient with respect to them: softmax minus
    one-hot, times the soft cap's slope.
    """
    slope = None
    if softcap:
        slope = 1 - logits.div_(softcap).tanh_().square()
        logits *= softcap
    logits -= logits.amax(dim=1, keepdim=True)
    picked = logits.gather(1, targets[:, None])
    sums = logits.exp_().sum(dim=1, keepdim=True)
    if training:
        logits.div_(sums).scatter_add_(1, targets[:, None], torch.full_like(sums, -1.0))
    if training and slope is not None:
        logits *= slope
    return (sums.log() - picked)[:, 0]


def _add_matmul(total: Tensor, left: Tensor, right: Tensor, fused: bool) -> None:
    """`total += left @ right` for an fp32 total, accumulated inside the matmul where the device can."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif fused and not total.is_cpu:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total += left @ right


class _ChunkedHead(NamedTuple):
    """The loop over chunks that both autograd functions share, with its loss kernel and compute dtype."""

    rule: LogitRule
    kernel: CrossEntropyKernel | None
    dtype: torch.dtype

    def run(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        wanted: Sequence[bool] = (False,) * 3, factors: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor | None]]:  # fmt: skip
        """Each label's cross-entropy, and the `wanted` gradients of their sum for `hidden`, `weight` and `bias`.

        `factors`, (labels,), weighs the labels in that sum. The gradients are in fp32 with their inputs'
        shapes, and the caller must still multiply them by `rule.scale`. For each chunk of labels:

        1. Multiply `hidden` by the head into a reused buffer, add the bias and scale: (chunk, vocabulary).
        2. Take the cross-entropy, which replaces the logits by their gradient if any gradient is wanted.
        3. Multiply that by `weight` for the chunk's rows of `hidden`'s gradient: (chunk, hidden_size).
        4. Add the chunk's share to the gradients of `weight` and `bias`.
        """
        rule, kernel, dtype = self
        to_hidden, to_weight, to_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if is_wanted and tensor is not None else None
            for tensor, is_wanted in zip((hidden, weight, bias), wanted, strict=True)
        )
        matrix, training = weight.to(dtype), any(wanted)
        losses = torch.empty(len(targets), dtype=torch.float32, device=hidden.device)
        size = loss_chunk_labels(len(weight), hidden.device.type, kernel is not None)
        buffer = matrix.new_empty(min(size, len(targets)), len(weight))
        for start in range(0, len(targets), size):
            part = slice(start, start + size)
            rows = hidden[part].to(dtype)
            logits = matmul(rows, matrix.T, out=buffer[: len(rows)])
            logits = logits if kernel else logits.float()
            if bias is not None:
                logits += bias
            if rule.scale != 1:
                logits *= rule.scale
            losses[part] = (kernel or _cross_entropy)(logits, targets[part], rule.softcap, training)
            if not training:
                continue
            # From here on, `logits` holds their own gradient.
            if factors is not None:
                logits *= factors[part, None]
            if to_bias is not None:
                to_bias += logits.sum(dim=0, dtype=torch.float32)
            gradient = logits.to(dtype)
            if to_hidden is not None:
                to_hidden[part] = matmul(gradient, matrix)
            if to_weight is not None:
                _add_matmul(to_weight, gradient.T, rows, kernel is not None)
        return losses, [to_hidden, to_weight, to_bias]


class _SummedLoss(torch.autograd.Function):
    """The summed loss. It computes the gradients in the forward pass, so the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: _ChunkedHead,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        wanted = [training and needed for needed in ctx.needs_input_grad[:3]]
        losses, ctx.gradients = head.run(hidden, weight, bias, targets, wanted)
        ctx.scale = head.rule.scale
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, to_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = (None if gradient is None else gradient.mul_(to_total * ctx.scale) for gradient in gradients)
        return (*scaled, None, None, None)


class _LogProbs(torch.autograd.Function):
    """Per-label log-probabilities.

    With a frozen head, each label's gradient is computed in the forward pass, and the backward pass only scales
    it. A trained head's gradient needs each label's weight, so the backward pass recomputes the logits.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: _ChunkedHead
    ) -> Tensor:
        at_once = ctx.needs_input_grad[:3] == (True, False, False)
        losses, (ctx.to_hidden, *_) = head.run(hidden, weight, bias, targets, (at_once, False, False))
        ctx.save_for_backward(*(() if at_once else (hidden, weight, bias, targets)))
        ctx.head = head
        return -losses

    @staticmethod
    def backward(ctx: Any, to_log_probs: Tensor) -> tuple[Tensor | None, ...]:
        factors = -ctx.head.rule.scale * to_log_probs
        if (to_hidden := ctx.to_hidden) is not None:
            ctx.to_hidden = None
            return to_hidden.mul_(factors[:, None]), None, None, None, None
        return *ctx.head.run(*ctx.saved_tensors, ctx.needs_input_grad[:3], factors)[1], None, None


def head_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rule: LogitRule,
    kernel: CrossEntropyKernel | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The summed cross-entropy, which carries the gradient, and each label's, (labels,), which does not."""
    head = _ChunkedHead(rule, kernel, compute_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        return _SummedLoss.apply(hidden, weight, bias, targets, head, torch.is_grad_enabled())


def head_log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rule: LogitRule,
    kernel: CrossEntropyKernel | None = None,
) -> Tensor:  # fmt: skip
    """Each target's differentiable log-probability, (labels,) in fp32."""
    head = _ChunkedHead(rule, kernel, compute_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        return _LogProbs.apply(hidden, weight, bias, targets, head)
