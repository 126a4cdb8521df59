"""The KL divergence between a student's and a teacher's next tokens, in chunks of labels, without full logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from shardrun.trainer.model.forward.label_logits import LabelLogits
from shardrun.trainer.model.kernels.cpu_matmul import matmul
from shardrun.trainer.model.kernels.head import loss_chunk_labels

DIVERGENCE_COPIES = 8
"""How many fp32 copies of a chunk of logits are alive while the divergence between two models is taken."""


def divergence_chunk_labels(vocabulary: int, device_kind: str) -> int:
    """How many labels one chunk holds where a student's and a teacher's logits are compared."""
    return loss_chunk_labels(vocabulary, device_kind, fused=False) // 4


class _WithGradients(torch.autograd.Function):
    """Gives a scalar the gradients that were computed with it, for the tensors that follow."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, gradients: list[Tensor | None], *tensors: Tensor | None) -> Tensor:
        ctx.gradients = gradients
        return total.clone()

    @staticmethod
    def backward(ctx: Any, to_total: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(None if gradient is None else gradient.mul_(to_total) for gradient in gradients)


class Distilled(NamedTuple):
    """The result of `Distillation.run`, in fp32 and detached."""

    per_label: Tensor
    """(labels, 3), in the student's order: the loss, and its divergence and cross-entropy."""
    gradients: list[Tensor | None]
    """Of the summed loss, for the student's `hidden`, `weight` and `bias`, where they need one."""

    def total(self, student: LabelLogits) -> Tensor:
        """The summed loss, as a part of the student's graph."""
        tensors = student.hidden, student.weight, student.bias
        return _WithGradients.apply(self.per_label[:, 0].sum(), self.gradients, *tensors)


def _raw_logits(rows: Tensor, matrix: Tensor | None, bias: Tensor | None) -> Tensor:
    raw = rows.float() if matrix is None else matmul(rows.to(matrix.dtype), matrix.T).float()
    return raw if bias is None else raw + bias


class Distillation(NamedTuple):
    """The loss `KL + cross_entropy_weight * cross-entropy` at each label. The heads multiply in `dtype`."""

    temperature: float
    reverse: bool
    """Whether it is KL(student, teacher), and not KL(teacher, student)."""
    cross_entropy_weight: float
    dtype: torch.dtype

    def _chunk(self, logits: Tensor, teachers: Tensor, targets: Tensor) -> Tensor:
        # Models with one tokenizer may pad their heads to different sizes, with rows that are no token's.
        shared = min(logits.shape[1], teachers.shape[1])
        own, taught = (
            (each[:, :shared] / self.temperature).log_softmax(dim=1) for each in (logits, teachers)
        )
        first, second = (own, taught) if self.reverse else (taught, own)
        divergence = (first.exp() * (first - second)).sum(dim=1)
        supervised = cross_entropy(
            logits if self.cross_entropy_weight else logits.detach(), targets, reduction="none"
        )
        return torch.stack(
            [divergence + self.cross_entropy_weight * supervised, divergence, supervised], dim=1
        )

    @torch.no_grad()
    def run(self, student: LabelLogits, teacher: LabelLogits, training: bool) -> Distilled:
        """The loss at each label and, if `training`, its gradients. Both models must have run the same examples.

        For each chunk of labels:

        1. Multiply both models' hidden states by their heads: (chunk, vocabulary) each.
        2. Take the loss, and its gradient for the student's raw logits.
        3. Multiply that back through the student's head, into the gradients of its three tensors.
        """
        # Each model has packed the examples in its own order.
        in_teacher = teacher.owners.argsort(stable=True)[student.owners.argsort(stable=True).argsort()]
        matrix, teachers_matrix = (
            None if each.weight is None else each.weight.to(self.dtype) for each in (student, teacher)
        )
        to_hidden, to_weight, to_bias = (
            torch.zeros_like(each, dtype=torch.float32)
            if training and each is not None and each.requires_grad
            else None
            for each in (student.hidden, student.weight, student.bias)
        )
        # A context rank may have no labels.
        device, found = student.hidden.device.type, [student.hidden.new_zeros(0, 3, dtype=torch.float32)]
        size = divergence_chunk_labels(max(student.vocabulary, teacher.vocabulary), device)
        for start in range(0, len(student.targets), size):
            part = slice(start, start + size)
            with torch.autocast(device, enabled=False):
                taught = _raw_logits(teacher.hidden[in_teacher[part]], teachers_matrix, teacher.bias)
                raw = _raw_logits(student.hidden[part], matrix, student.bias).detach()
                with torch.set_grad_enabled(training):
                    logits = student.rule.apply(raw.requires_grad_(training))
                    losses = self._chunk(logits, teacher.rule.apply(taught), student.targets[part])
                    total = losses[:, 0].sum()
                found.append(losses.detach())
                if not training:
                    continue
                (gradient,) = torch.autograd.grad(total, raw)
                if to_bias is not None:
                    to_bias += gradient.sum(dim=0)
                if to_hidden is not None:
                    to_hidden[part] = gradient if matrix is None else matmul(gradient.to(self.dtype), matrix)
                if to_weight is not None:
                    to_weight += gradient.to(self.dtype).T @ student.hidden[part].to(self.dtype)
        return Distilled(torch.cat(found), [to_hidden, to_weight, to_bias])
