"""Large fp32 matmuls on a CPU, through whichever of torch's two libraries is faster there.

torch multiplies fp32 with Intel's MKL, which does not use AVX-512 on AMD's processors. oneDNN, which torch also
ships, does, and is about twice as fast on them. Nothing here has a gradient: it is for autograd functions.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

# oneDNN generates code for each new shape, which a smaller matmul would not earn back.
_FEWEST_MULTIPLICATIONS = 2**24


@cache
def prefers_onednn() -> bool:
    """Whether this is an AMD processor with AVX-512, under a torch that has both libraries."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as facts:
        return (
            "AuthenticAMD" in facts.read(4096)
            and torch.backends.cpu.get_cpu_capability() == "AVX512"
            and torch.backends.mkl.is_available()
            and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        )
    return False


def uses_onednn(left: Tensor, right: Tensor) -> bool:
    """Whether `matmul` takes these two to oneDNN."""
    in_fp32_on_cpu = left.is_cpu and left.dtype == right.dtype == torch.float32
    if not in_fp32_on_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return left.numel() * right.shape[1] >= _FEWEST_MULTIPLICATIONS and prefers_onednn()


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right`, for (..., inputs) and (inputs, outputs). It may write into `out`; use what it returns."""
    if uses_onednn(left, right):
        # Its result is a view, which a model could not change in place once an autograd function has returned it.
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "").detach()
    return torch.matmul(left, right, out=out)
