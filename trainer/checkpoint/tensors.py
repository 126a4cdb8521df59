"""Reads a checkpoint's tensors. A rank reads only the pieces that overlap its own shards."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.backends.shards import FullTensor
from shardrun.trainer.checkpoint.folder import CheckpointState, DamagedCheckpoint
from shardrun.trainer.checkpoint.index import WEIGHTS, read_index
from shardrun.trainer.checkpoint.rounding import Rounding
from shardrun.trainer.run.progress import counted
from shardrun.trainer.util.errors import UserError

# Files stay mapped between reads, since a file of adapters has a long header, up to about this many bytes of them.
_MAPPED_BYTES = 2**28
_MOST_MAPPED_FILES = 512


class SavedTensors:
    """The tensors of one verified checkpoint, which are read from memory-mapped files as they are asked for."""

    def __init__(self, folder: Path, state: CheckpointState) -> None:
        self._folder, self._index = folder, read_index(folder, state)
        largest = max(file.size for file in state.files.values())
        most_files = min(_MAPPED_BYTES // largest or 1, _MOST_MAPPED_FILES)
        self._open = lru_cache(most_files)(lambda file: safe_open(folder / file, "pt"))

    @contextmanager
    def _reading(self, file: str) -> Iterator[Any]:
        try:
            yield self._open(file)
        except SafetensorError as error:
            raise DamagedCheckpoint(self._folder, f"{file} cannot be read ({error})") from None

    def _read(self, entry: str, elements: range) -> Tensor:
        _, starts, files = self._index[entry]
        if not elements:
            return torch.empty(0)
        result = None
        for at in range(bisect_right(starts, elements.start) - 1, bisect_left(starts, elements.stop)):
            with self._reading(files[at]) as tensors:
                piece = tensors.get_tensor(entry).flatten()
            first = max(elements.start, starts[at])
            part = piece[first - starts[at] : elements.stop - starts[at]]
            if len(part) == len(elements):
                return part
            result = part.new_empty(len(elements)) if result is None else result
            result[first - elements.start :][: len(part)] = part
        assert result is not None
        return result

    def _tensor(self, entry: str) -> FullTensor:
        return FullTensor(self._index[entry].shape, partial(self._read, entry))

    def _entries(self, weights: bool) -> list[str]:
        wanted = (entry for entry in self._index if entry.startswith(WEIGHTS) == weights)
        return sorted(wanted, key=lambda entry: self._index[entry].files[:1])

    def weights(self) -> dict[str, FullTensor]:
        """The trained weights, by parameter name."""
        return {entry.removeprefix(WEIGHTS): self._tensor(entry) for entry in self._entries(weights=True)}

    def check_fits(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raises `UserError` unless the checkpoint holds exactly the parameters that the model trains."""
        stored = {(name, tensor.shape) for name, tensor in self.weights().items()}
        if differing := stored ^ {(name, tuple(shape)) for name, shape in shapes.items()}:
            raise UserError(
                f"{self._folder} and this model do not train the same weights, such as {min(differing)[0]}. "
                "Check that the files of model.name have not changed."
            )

    def restore(self, backend: Backend, weights: bool, rounding: Rounding | None = None) -> None:
        """Loads this rank's shards of the weights, a collective, or with `weights` false of the optimizer state.

        With `rounding`, the weights get the values that an export gives them.
        """
        self.check_fits(backend.shapes)
        entries = self._entries(weights)
        for entry in counted(entries, len(entries), "saved tensors"):
            key, _, name = entry.partition("/")
            saved = self._tensor(entry)
            backend.write(name, key, rounding.as_exported(name, saved) if rounding else saved)
            backend.ranks.beat()
        if weights:
            backend.use_written_weights()
