"""RMS norms and gated MLPs that run a given kernel, swapped in for the model's own modules.

A module is swapped only if it gives the usual formula's numbers, whatever its class is called. The new one
holds the same parameters under the same names, so checkpoints and exports do not change.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

NormKernel = Callable[[Tensor, Tensor, float, float], Tensor]
"""Takes what `rms_norm` takes, and saves only its inputs for the backward pass."""
GateKernel = Callable[[Tensor, Tensor, str], Tensor]
"""Takes what `gated_activation` takes, and saves only its inputs for the backward pass."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Normalizes the last dimension in fp32 and scales it by `offset + weight`. Gemma's offset is 1."""
    return torch.rms_norm(hidden.float(), weight.shape, offset + weight.float(), epsilon).to(hidden.dtype)


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """SwiGLU or GeGLU."""
    return _ACTIVATIONS[activation](gate) * up


class _SavingInputs(torch.autograd.Function):
    """A formula of two tensors that keeps no intermediate result, and runs again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, formula: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(first, second)
        ctx.formula = formula
        return formula(first, second)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            return *torch.autograd.grad(ctx.formula(*inputs), inputs, gradient), None


def saving_inputs(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a plain torch formula a `NormKernel` or `GateKernel` that, like a fused one, saves only its inputs."""
    return lambda first, second, *settings: _SavingInputs.apply(
        first, second, lambda *tensors: formula(*tensors, *settings)
    )


class Recomputable(nn.Module):
    """A module with a result that is cheap to compute again from tensors that autograd keeps anyway."""

    on_result: Callable[[Tensor, Callable[[], Tensor]], None] | None = None
    """If set, it is called in each forward pass with that result and a function that computes it again."""


class FusedNorm(Recomputable):
    """An RMS norm that runs `kernel`."""

    def __init__(self, weight: nn.Parameter, epsilon: float, offset: float) -> None:
        super().__init__()
        self.weight, self.offset = weight, offset
        self.variance_epsilon = self.eps = epsilon  # Models read it under either name.
        self.kernel: NormKernel = saving_inputs(rms_norm)

    def forward(self, hidden: Tensor) -> Tensor:
        result = self.kernel(hidden, self.weight, self.eps, self.offset)
        if self.on_result:
            # A copy, because ZeRO-3 gathers the weight for this module's own backward pass alone.
            weight = self.weight.detach().clone()
            self.on_result(result, partial(self.kernel, hidden.detach(), weight, self.eps, self.offset))
        return result


class FusedMlp(Recomputable):
    """A gated MLP whose activation and product run `kernel`."""

    def __init__(self, original: Any, activation: str) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (getattr(original, name) for name in _PROJECTIONS)
        self.activation = activation
        self.kernel: GateKernel = saving_inputs(gated_activation)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_proj(hidden), self.up_proj(hidden)
        product = self.kernel(gate, up, self.activation)
        if self.on_result:
            self.on_result(product, partial(self.kernel, gate.detach(), up.detach(), self.activation))
        return self.down_proj(product)


def _gives(module: nn.Module, x: Tensor, expected: Tensor) -> bool:
    try:
        takes_only_x = len(inspect.signature(module.forward).parameters) == 1
        return takes_only_x and torch.allclose(module.forward(x), expected, atol=1e-5)
    except (RuntimeError, TypeError):
        return False


def _as_norm(module: Any) -> FusedNorm | None:
    """A `FusedNorm` for the module, if a copy of it computes an RMS norm on a test input."""
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not type(module).__name__.endswith("RMSNorm") or not epsilon:
        return None
    if [(name, parameter.dim()) for name, parameter in module.named_parameters()] != [("weight", 1)]:
        return None
    twin, size = copy.deepcopy(module), len(module.weight)
    twin.weight, x = nn.Parameter(torch.linspace(1, 3, size)), torch.linspace(-1, 2, size)[None, None]
    for offset in (0.0, 1.0):
        if _gives(twin, x, rms_norm(x, twin.weight, epsilon, offset)):
            return FusedNorm(module.weight, epsilon, offset)
    return None


def _as_mlp(module: Any) -> FusedMlp | None:
    """A `FusedMlp` for the module, if a copy of it with stand-in projections computes SwiGLU or GeGLU."""
    parts = {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}
    if parts != {*_PROJECTIONS, "act_fn"}:
        return None
    twin, x = copy.copy(module), torch.tensor([[[-200.0, -3, -1, 0.5, 2, 9, 200]]])
    # In training mode, so that any dropout shows. The instance's own attributes hide its submodules.
    vars(twin).update(training=True, gate_proj=torch.clone, up_proj=torch.neg, down_proj=torch.clone)
    for activation in _ACTIVATIONS:
        if _gives(twin, x, gated_activation(x, -x, activation)):
            return FusedMlp(module, activation)
    return None


def replacements(model: nn.Module) -> Iterator[tuple[str, FusedNorm | FusedMlp]]:
    """The path of each module that can be swapped, and the module to put there. The model is not changed."""
    for path, module in list(model.named_modules()):
        if fused := _as_norm(module) or _as_mlp(module):
            yield path, fused
