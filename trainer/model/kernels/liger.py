"""The three Liger kernels that are used, behind the signatures of their plain counterparts.

Each imports Liger when it is called, so that a broken installation fails inside the startup check.
"""

import torch
from torch import Tensor

from shardrun.trainer.data.examples import IGNORED


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # Not in place: some models add the norm's output to a residual that shares its gradient.
    return LigerRMSNormFunction.apply(hidden, weight, epsilon, offset, "gemma" if offset else "llama", False)


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """The backward pass writes its gradients over `gate` and `up`."""
    from liger_kernel.ops.geglu import LigerGELUMulFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return {"silu": LigerSiLUMulFunction, "gelu_tanh": LigerGELUMulFunction}[activation].apply(gate, up)


def cross_entropy(logits: Tensor, targets: Tensor, softcap: float | None, training: bool) -> Tensor:
    """A `head.CrossEntropyKernel`: each row's fp32 loss, (chunk,), from logits (chunk, vocabulary)."""
    from liger_kernel.ops.cross_entropy import cross_entropy_forward

    # This flag is how the kernel is asked to leave the gradient in the logits' place.
    logits = logits.detach().requires_grad_(training)
    options = {"lse_square_scale": 0.0, "label_smoothing": 0.0, "return_z_loss": False}
    return cross_entropy_forward(
        logits, targets, None, IGNORED, reduction="none", softcap=softcap, loss_dtype=torch.float32, **options
    )[0]
