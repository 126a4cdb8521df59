"""Rounds trained weights to an export's 16 bits, so that a small update is not lost.

Fine-tuning often moves a weight by less than half of the spacing of bf16, so rounding to the nearest value gives the
base model's weight back. Stochastic rounding goes up with a probability equal to the share of the spacing that the
weight has covered. Each weight is then right on average, and a matmul sums thousands of them.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from shardrun.trainer.backends.shards import FullTensor
from shardrun.trainer.distributed.seeding import seed_for

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_AT_ONCE = 2**22
# The share of the update that is kept is measured on this many weights of each tensor.
_MEASURED = 2**18


def stochastic(exact: Tensor, dtype: torch.dtype, seed: int, start: int = 0) -> Tensor:
    """Rounds flat fp32 values to a 16-bit dtype. A value that the dtype can hold stays as it is.

    `exact` holds a weight's elements from `start` on. The noise goes by position, however the weight is split.
    """
    dropped = (1 << _DROPPED_BITS[dtype]) - 1
    draws, skipped = divmod(start, 4)  # A draw has 4 times 16 bits.
    noise = np.random.PCG64(seed).advance(draws).random_raw(len(exact) // 4 + 2).view(np.int16)
    bits = torch.from_numpy(noise[skipped : skipped + len(exact)]).int().bitwise_and_(dropped)
    return bits.add_(exact.view(torch.int32)).bitwise_and_(~dropped).view(torch.float32).to(dtype)


class Rounding:
    """Rounds the weights of one export to `dtype`, and measures how much of their change from the base survives.

    The noise depends only on the seed and the weight's name, so two exports are identical.
    """

    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        self.dtype, self._seed = dtype, seed
        self._sums: dict[str, tuple[float, float, float]] = {}

    def read(self, name: str, read: Callable[[range], Tensor], count: int, base: Tensor | None) -> Tensor:
        """Returns a flat weight of `count` elements, which `read` gives in parts. `base` is its pretrained value."""
        result = torch.empty(count, dtype=self.dtype)
        for start in range(0, count, _AT_ONCE):
            exact = read(range(start, min(start + _AT_ONCE, count))).float()
            result[start : start + _AT_ONCE] = self._part(name, exact, start)
            if base is not None and not start and self.dtype != torch.float32:
                self._measure(name, *(each.flatten()[:_MEASURED].float() for each in (exact, result, base)))
        return result

    def _part(self, name: str, exact: Tensor, start: int) -> Tensor:
        if self.dtype == torch.float32:
            return exact
        return stochastic(exact, self.dtype, seed_for(self._seed, name), start)

    def as_exported(self, name: str, saved: FullTensor) -> FullTensor:
        """Returns a checkpoint's weight in fp32, but rounded as the export rounds it."""
        return saved._replace(
            read=lambda part: self._part(name, saved.read(part).float(), part.start).float()
        )

    def rounded(self, name: str, exact: Tensor, base: Tensor | None = None) -> Tensor:
        if exact.dtype == self.dtype or exact.is_meta:
            return exact.to(self.dtype)
        flat = exact.flatten()
        return self.read(name, lambda part: flat[part.start : part.stop], len(flat), base).view(exact.shape)

    def round_parameters(self, module: nn.Module, prefix: str = "") -> None:
        """Rounds, in place, each of the module's parameters that has another dtype. `prefix` is the module's path."""
        for name, parameter in module.named_parameters(prefix):
            parameter.data = self.rounded(name, parameter.data)

    def _measure(self, name: str, exact: Tensor, rounded: Tensor, base: Tensor) -> None:
        spacing = 1 << _DROPPED_BITS[self.dtype]
        below = exact.view(torch.int32) & -spacing
        variance = (exact - below.view(torch.float32)) * ((below + spacing).view(torch.float32) - exact)
        update = (exact - base).double()
        sums = (update.square(), update * (rounded - base), update.square() * variance)
        self._sums[name] = (float(sums[0].sum()), float(sums[1].sum()), float(sums[2].sum()))

    def kept(self) -> tuple[float, float]:
        """Returns the share of the update that survived rounding, and the standard deviation of that share.

        The share is the projection of the rounded change onto the exact change. It is 1 if no weight changed.
        """
        squares, products, variance = (sum(sums[at] for sums in self._sums.values()) for at in range(3))
        return (products / squares, math.sqrt(variance) / squares) if squares > 0 else (1.0, 0.0)
