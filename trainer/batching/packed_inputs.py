"""Collates examples into a packed row, and cuts that into sequence shards under context parallelism."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardrun.trainer.batching.inputs import Inputs, Labels, WholeRow
from shardrun.trainer.batching.packing import Packing, PrefixNode
from shardrun.trainer.batching.prefixes import needed_tokens, no_prefixes, shared_prefixes
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.distributed.mesh import ContextGroup


def pack_examples(
    examples: Sequence[Example], share_prefix: bool, kernel: str, state_kernels: bool
) -> Inputs:
    """Lays the examples out in one row, as `packing` describes. `kernel` and `state_kernels` go into the `Packing`."""
    rows = [needed_tokens(example) for example in examples]
    nodes, tokens, positions, read_at, targets, owners, start = [], [], [], [], [], [], 0
    for prefix, members in shared_prefixes(rows) if share_prefix else no_prefixes(len(rows)):
        nodes.append(PrefixNode(prefix, tuple(len(rows[member]) - prefix for member in members)))
        tokens.append(rows[members[0]][:prefix])
        positions.append(np.arange(prefix))
        prefix_start, start = start, start + prefix
        for member in members:
            shifted = examples[member].labels[1:]
            labelled = np.flatnonzero(shifted != IGNORED)
            tokens.append(rows[member][prefix:])
            positions.append(np.arange(prefix, len(rows[member])))
            read_at.append(np.where(labelled < prefix, prefix_start + labelled, start + labelled - prefix))
            targets.append(shifted[labelled])
            owners.append(np.full(len(labelled), member))
            start += len(rows[member]) - prefix

    def joined(parts: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts).astype(np.int64))

    labels = Labels(joined(targets), joined(read_at), joined(owners), len(examples))
    packing = replace(
        Packing.of(nodes, kernel), used_positions=labels.read_at.unique(), state_kernels=state_kernels
    )
    counts = joined([np.repeat([len(members), 1], [prefix, sum(members)]) for prefix, members in nodes])
    return Inputs(
        joined(tokens)[None], counts[None], labels, position_ids=joined(positions)[None], packing=packing
    )


def sequence_shard(row: Inputs, context: ContextGroup) -> tuple[Inputs, int]:
    """Narrows a packed row to this rank's tokens and the labels that are read at them. Also counts those tokens.

    Each shard ends with a filler token, which attends to nothing and has no label. It keeps the shard from being
    empty, and has the row's highest position, by which some models choose their rotary frequencies.
    """
    assert row.packing and row.position_ids is not None
    own = context.shares(row.input_ids.shape[1])[context.index]

    def shard(values: Tensor, filler: int) -> Tensor:
        return torch.cat([values[:, own.start : own.stop], values.new_full((1, 1), filler)], dim=1)

    targets, read_at, owners, examples, _ = row.labels
    places = ((read_at >= own.start) & (read_at < own.stop)).nonzero()[:, 0]
    labels = Labels(targets[places], read_at[places] - own.start, owners[places], examples)
    used_positions = torch.cat([labels.read_at.unique(), torch.tensor([len(own)])])
    inputs = Inputs(
        shard(row.input_ids, 0),
        shard(row.token_counts, 0),
        labels,
        position_ids=shard(row.position_ids, int(row.position_ids.max())),
        rope_lengths=None
        if row.rope_lengths is None
        else shard(row.rope_lengths, int(row.rope_lengths.max())),
        packing=replace(row.packing, used_positions=used_positions, context=context),
        whole_row=WholeRow(owners, places),
    )
    return inputs, len(own)
