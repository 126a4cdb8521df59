"""Checks that sharded weights, once gathered, are bit for bit what was loaded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

_PARTS = 61
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class WeightCheck:
    """Takes a checksum of each weight before it is sharded, to compare with the gathered one."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        self._loaded: dict[nn.Module, dict[str, Tensor]] = {}

    def _checksum(self, parameter: Tensor) -> Tensor:
        """Sums each of several slices of the bits, with overflow, so that shards in the wrong order show too."""
        # A trained weight may be gathered in the compute dtype.
        values = parameter.data.to(self._dtype) if parameter.requires_grad else parameter.data
        bits = values.flatten().view(_INTEGERS[values.element_size()])
        even, rest = bits.tensor_split([len(bits) - len(bits) % _PARTS])
        return torch.cat([even.view(_PARTS, len(even) // _PARTS).sum(1, dtype=bits.dtype), rest]).cpu()

    def recording(self, blocks: Iterable[nn.Module]) -> Iterator[nn.Module]:
        """Yields the blocks of `Placement.blocks` unchanged, after taking each one's checksums."""
        paths, seen = {module: path for path, module in self._model.named_modules()}, set[str]()
        for block in blocks:
            named = block.named_parameters(paths[block])
            self._loaded[block] = {name: self._checksum(values) for name, values in named if name not in seen}
            seen.update(self._loaded[block])
            yield block

    def first_changed(
        self, gathered: Callable[[nn.Module, list[nn.Parameter]], AbstractContextManager[object]]
    ) -> str | None:
        """The name of a weight that differs on this rank, or None. A collective: it gathers each block in turn."""
        changed, find = [], self._model.get_parameter
        for block, checksums in self._loaded.items():
            with gathered(block, [find(name) for name in checksums]):
                changed += [
                    name
                    for name, checksum in checksums.items()
                    if not torch.equal(self._checksum(find(name)), checksum)
                ]
        return changed[0] if changed else None
