"""One rank's stretch of a packed row, under context parallelism.

Each stretch ends with a filler token, which attends to nothing and has no label. It keeps a stretch from being
empty, and has the row's highest position, by which some models choose their rotary frequencies.
"""

from typing import Any

import torch
from torch import Tensor

from shardrun.trainer.distributed.mesh import ContextGroup


def shard_of(inputs: dict[str, Any], context: ContextGroup) -> tuple[dict[str, Any], int]:
    """Narrows what `pack_examples` gave to this rank's tokens, and to the labels that are read at them.

    Returns those inputs, and the number of tokens without the filler. The inputs gain `all_owners`, which is
    `owners` for the whole row, and `label_places`, the index of each of this rank's labels in that.
    """
    own = context.shares(inputs["input_ids"].shape[1])[context.index]

    def stretch(values: Tensor, filler: int) -> Tensor:
        part = values[..., own.start : own.stop]
        return torch.cat([part, part.new_full((*part.shape[:-1], 1), filler)], dim=-1)

    places = ((inputs["read_at"] >= own.start) & (inputs["read_at"] < own.stop)).nonzero()[:, 0]
    read_at = inputs["read_at"][places] - own.start
    inputs["packing"].context = context
    if "rope_lengths" in inputs:
        inputs["rope_lengths"] = stretch(inputs["rope_lengths"], int(inputs["rope_lengths"].max()))
    return inputs | {
        "input_ids": stretch(inputs["input_ids"], 0),
        "position_ids": stretch(inputs["position_ids"], int(inputs["position_ids"].max())),
        "token_counts": stretch(inputs["token_counts"], 0),
        "read_at": read_at,
        "used_positions": torch.cat([read_at.unique(), torch.tensor([len(own)])]),
        "targets": inputs["targets"][places],
        "owners": inputs["owners"][places],
        "all_owners": inputs["owners"],
        "label_places": places,
    }, len(own)
