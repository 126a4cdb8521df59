"""What the modules that replace a model's own norms and MLPs have in common.

A module is replaced only if it gives the usual formula's numbers, whatever its class is called. The new one holds
the same parameters under the same names, so checkpoints and exports do not change.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Fused = TypeVar("Fused", bound=nn.Module)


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
    """Wraps a formula of two tensors so that, like a fused kernel, it saves only its inputs for the backward pass."""
    return lambda first, second, *settings: _SavingInputs.apply(
        first, second, lambda *tensors: formula(*tensors, *settings)
    )


class Recomputable(nn.Module):
    """A module with a result that is cheap to compute again from tensors that autograd keeps anyway."""

    on_result: Callable[[Tensor, Callable[[], Tensor]], None] | None = None
    """If set, it is called in each forward pass with that result and a function that computes it again."""


def gives(module: nn.Module, x: Tensor, expected: Tensor) -> bool:
    """Whether the module takes `x` alone, and returns `expected` for it."""
    try:
        takes_only_x = len(inspect.signature(module.forward).parameters) == 1
        return takes_only_x and torch.allclose(module.forward(x), expected, atol=1e-5)
    except (RuntimeError, TypeError):
        return False


def replacements(model: nn.Module, convert: Callable[[Any], Fused | None]) -> Iterator[tuple[str, Fused]]:
    """Yields the path of each module that `convert` has a replacement for, with that replacement."""
    for path, module in list(model.named_modules()):
        if fused := convert(module):
            yield path, fused


def swap_modules(model: nn.Module, convert: Callable[[Any], nn.Module | None]) -> None:
    """Puts the `replacements` into the model."""
    for path, fused in replacements(model, convert):
        model.set_submodule(path, fused)
