"""The output head and the cross-entropy in one, chunk by chunk, so that full logits never exist."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardrun.trainer.fit.memory import loss_chunk_labels


class LogitRule(NamedTuple):
    """What a model does to its logits after the head."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        text = config.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(text, "final_logit_softcapping", None))


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so backward has only to scale them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        rule: LogitRule, dtype: torch.dtype, training: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        to_hidden, to_weight, to_bias = (
            torch.zeros_like(tensor, dtype=torch.float32)
            if training and needed and tensor is not None
            else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        matrix = weight.to(dtype)
        losses = torch.empty(len(targets), dtype=torch.float32, device=hidden.device)
        size = loss_chunk_labels(len(weight), hidden.device.type)
        buffer = matrix.new_empty(min(size, len(targets)), len(weight))
        for start in range(0, len(targets), size):
            part = slice(start, start + size)
            rows, wanted = hidden[part].to(dtype), targets[part, None]
            logits = torch.mm(rows, matrix.T, out=buffer[: len(rows)]).float()
            if bias is not None:
                logits += bias
            if rule.scale != 1:
                logits *= rule.scale
            slope = None
            if rule.softcap:
                slope = 1 - logits.div_(rule.softcap).tanh_().square()
                logits *= rule.softcap
            logits -= logits.amax(dim=1, keepdim=True)
            picked = logits.gather(1, wanted)
            sums = logits.exp_().sum(dim=1, keepdim=True)
            losses[part] = (sums.log() - picked)[:, 0]
            if not training:
                continue
            gradient = logits.div_(sums).scatter_add_(1, wanted, torch.full_like(sums, -1.0))
            if slope is not None:
                gradient *= slope
            if to_bias is not None:
                to_bias += gradient.sum(dim=0)
            gradient = gradient.to(dtype)
            if to_hidden is not None:
                to_hidden[part] = gradient @ matrix
            if to_weight is not None and dtype == torch.float32:
                to_weight.addmm_(gradient.T, rows)
            elif to_weight is not None:
                to_weight += gradient.T @ rows
        ctx.gradients, ctx.scale = (to_hidden, to_weight, to_bias), rule.scale
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, to_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = (None if gradient is None else gradient.mul_(to_total * ctx.scale) for gradient in gradients)
        return (*scaled, None, None, None, None)


def head_loss(hidden: Tensor, head: Any, targets: Tensor, rule: LogitRule) -> tuple[Tensor, Tensor]:
    """The summed loss, and each label's. The head's weight is read once, so sharding gathers it once."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    weight, bias = head.weight, getattr(head, "bias", None)
    with torch.autocast(device, enabled=False):
        return _HeadLoss.apply(hidden, weight, bias, targets, rule, dtype, torch.is_grad_enabled())
