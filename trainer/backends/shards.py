"""How a backend hands its part of a tensor to a checkpoint, and takes it back.

Every backend's part is one contiguous range of the full tensor's elements, in row-major order: some rows under
FSDP2, an equal share under ZeRO-3, and whatever falls into a rank's flat partition under ZeRO-1 and ZeRO-2.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Shard(NamedTuple):
    """The part of one full tensor that this rank holds."""

    shape: tuple[int, ...]
    """The shape of the full tensor."""
    dtype: torch.dtype
    elements: range
    """Which elements of the flattened full tensor this rank holds. It may be empty."""
    values: Callable[[], Tensor]
    """Gives those elements, (len(elements),). That may copy them, so use one shard's at a time."""
    replica: int = 0
    """This rank's number among the `replicas`."""
    replicas: int = 1
    """How many ranks hold these same elements."""


class FullTensor(NamedTuple):
    """A tensor to be loaded, of which a rank reads only the elements that it needs."""

    shape: tuple[int, ...]
    read: Callable[[range], Tensor]
    """Gives a contiguous range of the flattened tensor's elements, on the CPU."""

    @classmethod
    def of(cls, values: Tensor) -> "FullTensor":
        return cls(tuple(values.shape), lambda elements: values.flatten()[elements.start : elements.stop])

    def whole(self) -> Tensor:
        return self.read(range(math.prod(self.shape))).view(self.shape)
