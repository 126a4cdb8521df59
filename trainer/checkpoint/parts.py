"""Decides which pieces of its shards a rank writes, and into which files, without any communication."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.backends.shards import Shard
from shardrun.trainer.checkpoint.index import WEIGHTS

FILE_BYTES = 2**28
"""The most tensor bytes in one file. It is a power of two, since torch rounds pinned memory up to those."""


class Piece(NamedTuple):
    """A contiguous part of one of this rank's shards."""

    shard: Shard
    elements: range
    """Its place in the flattened full tensor."""

    @property
    def nbytes(self) -> int:
        return len(self.elements) * self.shard.dtype.itemsize

    def values(self) -> Tensor:
        """The live values, not a copy. They are flat, unless they are the whole tensor."""
        shard, elements = self
        flat = shard.values()[elements.start - shard.elements.start :][: len(elements)]
        return flat.view(shard.shape) if len(elements) == math.prod(shard.shape) else flat


Part = dict[str, Piece]
"""The contents of one file, by the name of each piece's tensor."""


def shards_of(backend: Backend) -> dict[str, Shard]:
    """Returns this rank's shard of each tensor that is saved, by the tensor's name in the checkpoint."""
    return {f"{key}/{name}": backend.shard(name, key) for name, key in backend.state()}


def _own_pieces(shards: Mapping[str, Shard]) -> Iterator[tuple[str, Piece]]:
    """Yields the pieces that this rank writes. Ranks with replicas of a shard each write an equal share of it."""
    by_replica: dict[tuple[int, int], Part] = {}
    for name, shard in shards.items():
        by_replica.setdefault((shard.replica, shard.replicas), {})[name] = Piece(shard, shard.elements)
    for (replica, replicas), pieces in by_replica.items():
        total, offset = sum(piece.nbytes for piece in pieces.values()), 0
        edges = (total * replica // replicas, total * (replica + 1) // replicas)
        for name, piece in pieces.items():
            first, last = (max(edge - offset, 0) // piece.shard.dtype.itemsize for edge in edges)
            yield name, Piece(piece.shard, piece.elements[first:last])
            offset += piece.nbytes


def _filled(pieces: Iterator[tuple[str, Piece]]) -> list[Part]:
    parts: list[Part] = []
    room = 0
    for name, (shard, elements) in pieces:
        while elements:
            if room < shard.dtype.itemsize:
                parts.append({})
                room = FILE_BYTES
            piece = parts[-1][name] = Piece(shard, elements[: room // shard.dtype.itemsize])
            elements, room = elements[len(piece.elements) :], room - piece.nbytes
    return parts


def own_parts(shards: Mapping[str, Shard]) -> list[Part]:
    """Plans this rank's files. Weights get files of their own, so an export need not verify the optimizer state."""
    weights = {name: shard for name, shard in shards.items() if name.startswith(WEIGHTS)}
    others = {name: shard for name, shard in shards.items() if name not in weights}
    return _filled(_own_pieces(weights)) + _filled(_own_pieces(others))
