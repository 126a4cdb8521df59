"""A flat micro-batch: examples end to end in one row, with each shared prefix there once."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.prefixes import group_by_prefix, needed_tokens, ungrouped


class Family(NamedTuple):
    """A stretch of the row: a prefix, which may be empty, then each member's own tokens."""

    prefix: int
    members: tuple[int, ...]


class VarlenIndex(NamedTuple):
    query_ends: torch.Tensor
    key_ends: torch.Tensor
    longest_query: int
    longest_key: int
    keys: torch.Tensor | None
    """Positions that lay the keys out with each member behind its own copy of the prefix."""


class Packing:
    """Who attends to whom. It reaches the attention function as a keyword of the model's forward pass."""

    def __init__(self, families: Sequence[Family], kernel: str) -> None:
        self.families, self.kernel = families, kernel
        self.device = torch.device("cpu")
        self.used_positions: torch.Tensor | None = None
        """Where the last layer's output is read."""
        self.masks: dict[Any, torch.Tensor] = {}
        """Built by the first layer and reused by the others."""
        self.windows_seen: list[int | None] = []

    @cached_property
    def varlen(self) -> VarlenIndex:
        queries, keys, start = [], [], 0
        for prefix, members in self.families:
            shared = np.arange(start, start + prefix)
            if prefix:
                queries.append(prefix)
                keys.append(shared)
            start += prefix
            for length in members:
                queries.append(length)
                keys.append(np.concatenate([shared, np.arange(start, start + length)]))
                start += length
        key_lengths = [len(part) for part in keys]
        query_ends, key_ends = (
            torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)).to(self.device, non_blocking=True)
            for lengths in (queries, key_lengths)
        )
        copies = torch.from_numpy(np.concatenate(keys)).to(self.device, non_blocking=True)
        return VarlenIndex(
            query_ends, key_ends, max(queries), max(key_lengths), copies if len(copies) > start else None
        )


def flatten(examples: Sequence[Example], share_prefix: bool, kernel: str) -> dict[str, Any]:
    """The row, and for each label: its position there, its target and the example that owns it."""
    rows = [needed_tokens(example) for example in examples]
    families, tokens, positions, read_at, targets, owners, start = [], [], [], [], [], [], 0
    for prefix, members in group_by_prefix(rows) if share_prefix else ungrouped(len(rows)):
        families.append(Family(prefix, tuple(len(rows[member]) - prefix for member in members)))
        tokens.append(rows[members[0]][:prefix])
        positions.append(np.arange(prefix))
        prefix_start, start = start, start + prefix
        for member in members:
            labels = examples[member].labels[1:]
            labelled = np.flatnonzero(labels != IGNORED)
            tokens.append(rows[member][prefix:])
            positions.append(np.arange(prefix, len(rows[member])))
            read_at.append(np.where(labelled < prefix, prefix_start + labelled, start + labelled - prefix))
            targets.append(labels[labelled])
            owners.append(np.full(len(labelled), member))
            start += len(rows[member]) - prefix

    def joined(parts: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts).astype(np.int64))

    return {
        "input_ids": joined(tokens)[None],
        "position_ids": joined(positions)[None],
        "read_at": joined(read_at),
        "used_positions": joined(read_at).unique(),
        "targets": joined(targets),
        "owners": joined(owners),
        "examples": len(examples),
        "packing": Packing(families, kernel),
    }
