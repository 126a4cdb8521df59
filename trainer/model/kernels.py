"""Liger's fused norms and gated activations, where it is installed and a module proves to be the usual kind."""

import copy
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from shardrun.trainer.config.plan import Plan

NormKernel = Callable[[Tensor, Tensor, float], Tensor]
GateKernel = Callable[[Tensor, Tensor], Tensor]


class FusedNorm(nn.Module):
    def __init__(self, original: Any, kernel: NormKernel) -> None:
        super().__init__()
        self.weight, self.variance_epsilon, self._kernel = original.weight, original.variance_epsilon, kernel

    def forward(self, hidden: Tensor) -> Tensor:
        return self._kernel(hidden, self.weight, self.variance_epsilon)


class FusedMlp(nn.Module):
    def __init__(self, original: Any, kernel: GateKernel) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (
            original.gate_proj,
            original.up_proj,
            original.down_proj,
        )
        self._kernel = kernel

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self._kernel(self.gate_proj(hidden), self.up_proj(hidden)))


def _is_plain_norm(module: Any) -> bool:
    """Tried on numbers, since Gemma's norm, for one, has the same parts and another formula."""
    parts = [name for name, _ in module.named_parameters()]
    if (
        not type(module).__name__.endswith("RMSNorm")
        or parts != ["weight"]
        or not hasattr(module, "variance_epsilon")
    ):
        return False
    twin, x = copy.deepcopy(module), torch.linspace(-1, 2, 8)[None]
    twin.weight = nn.Parameter(torch.linspace(1, 3, 8))
    try:
        return torch.allclose(
            twin(x), torch.rms_norm(x, [8], twin.weight, module.variance_epsilon), atol=1e-5
        )
    except (RuntimeError, TypeError):
        return False


def _is_plain_mlp(module: Any) -> bool:
    parts = ("gate_proj", "up_proj", "down_proj")
    if {name for name, _ in module.named_children()} != {*parts, "act_fn"} or list(
        module.parameters(recurse=False)
    ):
        return False
    twin, x = copy.copy(module), torch.linspace(-20, 20, 9)[None, None]
    twin._modules = {"act_fn": module.act_fn, **dict.fromkeys(parts, nn.Identity())}
    twin.training = True  # So that any dropout shows.
    try:
        return torch.allclose(twin(x), silu(x) * x, atol=1e-5)
    except (RuntimeError, TypeError):
        return False


def fuse(model: nn.Module, norm: NormKernel, gate: GateKernel) -> int:
    """Swaps modules for equal ones with the same parameters under the same names. Returns how many."""
    swapped = 0
    for name, module in list(model.named_modules()):
        if _is_plain_norm(module):
            model.set_submodule(name, FusedNorm(module, norm))
        elif _is_plain_mlp(module):
            model.set_submodule(name, FusedMlp(module, gate))
        else:
            continue
        swapped += 1
    return swapped


def speed_up(model: nn.Module, plan: Plan, device: torch.device) -> dict[str, str]:
    """Returns the plan's reason, if there is anything to say."""
    if device.type != "cuda" or plan.compile or find_spec("liger_kernel") is None:
        return {}
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    def norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        # Not in place: some models add the norm's output to a residual that shares its gradient.
        return LigerRMSNormFunction.apply(hidden, weight, epsilon, 0.0, "llama", False)

    swapped = fuse(model, norm, LigerSiLUMulFunction.apply)
    return {"kernels": f"Liger is installed, and its kernels run {swapped} norms and MLPs."}
