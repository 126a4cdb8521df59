"""How the ranks are grouped to share one copy of the weights, or one micro-batch.

Both kinds of group are runs of consecutive ranks, so a group that fits in a node stays inside it. They are
independent of each other: gradients are always summed over all ranks.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardrun.trainer.distributed.joining import COLLECTIVE_TIMEOUT, lengthen_timeouts
from shardrun.trainer.distributed.ranks import Ranks


def weight_mesh(ranks: Ranks, shard_group: int) -> DeviceMesh:
    """FSDP2's mesh: (copies, shards), or (shards,) if all ranks share one copy. A collective."""
    copies = ranks.world_size // shard_group
    if copies == 1:
        return init_device_mesh(ranks.device.type, (shard_group,))
    mesh = init_device_mesh(ranks.device.type, (copies, shard_group), mesh_dim_names=("copies", "shards"))
    lengthen_timeouts()
    return mesh


@cache
def _own_group(size: int) -> Any:
    return dist.new_subgroups(size, timeout=COLLECTIVE_TIMEOUT)[0]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = received, sent, group
        result = values.new_empty(sum(received))
        dist.all_to_all_single(result, values.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None


@dataclass(frozen=True)
class ContextGroup:
    """The ranks that share each micro-batch under context parallelism. The default is a rank by itself."""

    size: int = 1
    index: int = 0
    """This rank's place in the group."""
    group: Any = None

    @classmethod
    def of(cls, ranks: Ranks, size: int) -> "ContextGroup":
        """Divides the ranks into groups of `size`, and returns this rank's group. A collective over all ranks."""
        return cls(size, ranks.rank % size, _own_group(size)) if size > 1 else cls()

    def shares(self, count: int) -> list[range]:
        """Cuts `count` tokens or heads into one range for each rank. Their lengths differ by at most 1."""
        return [range(count * at // self.size, count * (at + 1) // self.size) for at in range(self.size)]

    def exchange(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """An all-to-all of a flat tensor, with a gradient. The lists count the elements to and from each rank."""
        return _AllToAll.apply(values, sent, received, self.group)

    def summed(self, part: Tensor) -> Tensor:
        """All-reduces `part`. Every rank computes the same loss from the sum, so only its own part gets a gradient."""
        if self.size == 1:
            return part
        total = part.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (part - part.detach()) if part.requires_grad else total
