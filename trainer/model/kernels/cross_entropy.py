"""Liger's cross-entropy, as the loss of the chunked head."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardrun.trainer.data.examples import IGNORED
from shardrun.trainer.model.kernels.base import ROWS, Checker, Cost, Kernel
from shardrun.trainer.model.kernels.head import LogitRule, head_loss
from shardrun.trainer.model.skeleton import base_of


def liger_kernel(logits: Tensor, targets: Tensor, softcap: float | None, training: bool) -> Tensor:
    """A `head.CrossEntropyKernel`: each row's fp32 loss, (chunk,), from logits (chunk, vocabulary)."""
    from liger_kernel.ops.cross_entropy import cross_entropy_forward

    # This flag is how the kernel is asked to leave the gradient in the logits' place.
    logits = logits.detach().requires_grad_(training)
    options = {"lse_square_scale": 0.0, "label_smoothing": 0.0, "return_z_loss": False}
    return cross_entropy_forward(
        logits, targets, None, IGNORED, reduction="none", softcap=softcap, loss_dtype=torch.float32, **options
    )[0]


def check_size(checker: Checker, vocabulary: int, rule: LogitRule) -> str | None:
    targets = torch.linspace(0, vocabulary - 1, ROWS, device=checker.device).long()
    return checker.compare(
        lambda hidden, weight: head_loss(hidden, weight, None, targets, rule, liger_kernel)[0],
        lambda hidden, weight: functional.cross_entropy(
            rule.apply(hidden @ weight.T), targets, reduction="sum"
        ),
        checker.random(ROWS, 16),
        checker.random(vocabulary, 16, scale=0.4),
    )


def _head(model: Any) -> Any:
    return base_of(model).get_output_embeddings()


def _check(model: Any, checker: Checker) -> Iterator[str | None]:
    yield check_size(checker, len(_head(model).weight), LogitRule.of(base_of(model).config))


def _install(model: Any) -> None:
    _head(model).loss_kernel = liger_kernel  # `ChunkedForward` looks for it there.


KERNEL = Kernel(
    applies=lambda model: _head(model) is not None,
    check=_check,
    install=_install,
    cost=Cost(computes_loss=True),
    needs_liger=True,
)
