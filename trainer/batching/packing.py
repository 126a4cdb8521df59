"""A packed micro-batch: examples end to end in one row, with each shared prefix there once.

The examples `P a a`, `P b` and `c c`, where P is a prefix of three tokens, become:

    tokens      P P P a a b c c
    positions   0 1 2 3 4 3 0 1
    nodes       PrefixNode(3, (2, 1)), PrefixNode(0, (2,))

A token attends to its node's prefix and to the earlier tokens of its own example, and to nothing else.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from shardrun.trainer.batching.prefixes import needed_tokens, no_prefixes, shared_prefixes
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.distributed.mesh import ContextGroup


class PrefixNode(NamedTuple):
    """A stretch of the packed row: a shared prefix, which may be empty, then each member example's own tokens."""

    prefix: int
    """The prefix's length."""
    members: tuple[int, ...]
    """Each member's length without the prefix."""


class VarlenIndex(NamedTuple):
    """The row as variable-length attention kernels take it. Each prefix and each member is one sequence.

    The `cu_seqlens` are (sequences + 1,) in int32: where each sequence's queries and keys start.
    """

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    keys: torch.Tensor | None
    """(cu_seqlens_k[-1],): the row positions to gather keys and values from, so that each member has a copy of
    its prefix before it. None if no prefix is shared."""


class BatchIndex(NamedTuple):
    """A row without shared prefixes as a right-padded batch, for layers that carry state along the sequence."""

    shape: tuple[int, int]
    """(examples, the longest one's length)."""
    places: torch.Tensor
    """(tokens,): each token's index in the flattened batch."""
    examples: torch.Tensor
    """(1, tokens) in int32: each token's example."""


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        ctx.positions, ctx.shape = positions, rows.shape
        return rows.index_select(0, positions)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.positions, gradient.float()), None


def copy_rows(rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Gathers `rows[positions]`, (positions, ...), and sums the gradients of a row's copies in fp32.

    A shared prefix has a copy for each example, and a running sum in bf16 soon stops growing.
    """
    return _Copies.apply(rows, positions)


class Packing:
    """Says which tokens of a packed row attend to which. The model's forward pass hands it to the attention."""

    def __init__(self, nodes: Sequence[PrefixNode], kernel: str) -> None:
        self.nodes, self.kernel = nodes, kernel
        self.device = torch.device("cpu")
        self.context = ContextGroup()
        """The ranks that share the row. `nodes` describes all of it, of which each rank holds a stretch."""
        self.used_positions: torch.Tensor | None = None
        """The distinct positions at which the last layer's output is read."""
        self.state_kernels = False
        """Whether a hybrid's GPU kernels are told where the examples start. Otherwise they get `batch_index`."""
        self.masks: dict[Any, torch.Tensor] = {}
        """Attention masks, which the first layer builds and the others reuse."""
        self.windows_seen: list[int | None] = []
        """The sliding window that each attention call was given, which the packing check inspects."""

    @cached_property
    def tokens(self) -> int:
        return sum(prefix + sum(members) for prefix, members in self.nodes)

    @cached_property
    def batch_index(self) -> BatchIndex:
        lengths = [length for node in self.nodes for length in node.members]
        examples = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        places = examples.astype(np.int64) * max(lengths) + np.concatenate([np.arange(n) for n in lengths])
        tensors = (
            torch.from_numpy(each).to(self.device, non_blocking=True) for each in (places, examples[None])
        )
        return BatchIndex((len(lengths), max(lengths)), *tensors)

    @cached_property
    def varlen(self) -> VarlenIndex:
        """The row's index for variable-length attention, built on `device` once for all layers."""
        queries, keys, start = [], [], 0
        for prefix, members in self.nodes:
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
        cu_seqlens_q, cu_seqlens_k = (
            torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)).to(self.device, non_blocking=True)
            for lengths in (queries, key_lengths)
        )
        copies = torch.from_numpy(np.concatenate(keys)).to(self.device, non_blocking=True)
        return VarlenIndex(
            cu_seqlens_q,
            cu_seqlens_k,
            max(queries),
            max(key_lengths),
            copies if len(copies) > start else None,
        )


def pack_examples(examples: Sequence[Example], share_prefix: bool, kernel: str) -> dict[str, Any]:
    """Packs examples into one row, and returns the inputs of its forward pass.

    - `input_ids`, `position_ids`: (1, tokens).
    - `read_at`: (labels,), the position in the row whose output predicts each label.
    - `used_positions`: the distinct values of `read_at`, sorted. Several labels may read one prefix position.
    - `targets`: (labels,), the labels themselves.
    - `owners`: (labels,), each label's index into `examples`.
    - `token_counts`: (tokens,), how many examples each token belongs to.
    - `examples`: the number of examples.
    - `packing`: the `Packing`, with the attention `kernel` to use.
    """
    rows = [needed_tokens(example) for example in examples]
    nodes, tokens, positions, read_at, targets, owners, start = [], [], [], [], [], [], 0
    for prefix, members in shared_prefixes(rows) if share_prefix else no_prefixes(len(rows)):
        nodes.append(PrefixNode(prefix, tuple(len(rows[member]) - prefix for member in members)))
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
        "token_counts": joined(
            [np.repeat([len(members), 1], [prefix, sum(members)]) for prefix, members in nodes]
        ),
        "examples": len(examples),
        "packing": Packing(nodes, kernel),
    }
