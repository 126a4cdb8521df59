"""Turns a step's groups, which are the same on every rank, into this rank's collated micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from shardrun.trainer.batching.balancing import GroupCost, balance_across_ranks, pool_of
from shardrun.trainer.batching.inputs import Inputs, map_tensors
from shardrun.trainer.batching.lazy_groups import lengths_of
from shardrun.trainer.data.examples import Example, Group
from shardrun.trainer.distributed.mesh import ContextGroup
from shardrun.trainer.distributed.ranks import Ranks


class Collator(Protocol):
    """The part of `model.forward.base.Forward` that batching needs."""

    context: ContextGroup

    def costs(self, groups: Sequence[Group]) -> list[GroupCost]: ...

    def cut(self, costs: Sequence[GroupCost], budget: int) -> list[list[GroupCost]]: ...

    def collate(self, examples: Sequence[Example]) -> tuple[Inputs, int]: ...


class MicroBatch(NamedTuple):
    """The inputs of one forward pass, and the groups whose examples they hold, in that order."""

    inputs: Inputs
    computed_tokens: int
    """The tokens that the layers will run on: with any padding, and with each shared prefix once."""
    groups: Sequence[Group]
    is_dummy: bool = False
    """Whether this is a dummy batch, which only lets its rank join the collectives. Its loss must get no weight."""


@dataclass(frozen=True)
class Batcher:
    """Balances groups across ranks, cuts this rank's share into micro-batches, and collates those.

    The ranks of a pool each compute all of that pool's shares, so they agree without a collective, and the work
    does not grow with the world size.
    """

    collator: Collator
    dummy_group: Group
    ranks: Ranks
    in_lockstep: bool
    """Whether every rank must make the same number of forward passes. Otherwise each makes at least one."""

    @property
    def share_count(self) -> int:
        """The number of shares that a step is divided into. The ranks of a context group have one share together."""
        return self.ranks.world_size // self.collator.context.size

    def collate(self, groups: Sequence[Group], is_dummy: bool = False) -> MicroBatch:
        inputs, computed = self.collator.collate([example for group in groups for example in group.examples])
        if self.ranks.device.type == "cuda":
            # Copies from pinned memory overlap with the previous micro-batch's compute.
            with torch.cuda.device(self.ranks.device):
                inputs = map_tensors(torch.Tensor.pin_memory, inputs)
        return MicroBatch(inputs, computed, groups, is_dummy)

    def dummy(self) -> MicroBatch:
        return self.collate([self.dummy_group], is_dummy=True)

    def own_micro_batches(self, groups: Sequence[Group], budget: int) -> list[MicroBatch]:
        """This rank's share of the groups, in micro-batches of about `budget` tokens. There may be none."""
        own = self.ranks.rank // self.collator.context.size
        pool, positions = pool_of(lengths_of(groups), own, self.share_count)
        pooled = [groups[position] for position in positions]
        share = balance_across_ranks(self.collator.costs(pooled), len(pool))[pool.index(own)]
        cuts = self.collator.cut(share, budget)
        return [self.collate([pooled[cost.position] for cost in costs]) for costs in cuts]

    def with_dummies(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        """Adds the dummy batches that this rank needs to join every collective. With `in_lockstep` it is one too."""
        count = self.ranks.reduce_on_device([len(batches)], largest=True)[0] if self.in_lockstep else 1
        return batches + [self.dummy() for _ in range(int(count) - len(batches))]

    def micro_batches(self, groups: Sequence[Group], budget: int) -> list[MicroBatch]:
        """This rank's micro-batches, and then any dummy ones. A collective if `in_lockstep`."""
        return self.with_dummies(self.own_micro_batches(groups, budget))

    def largest(self, groups: Sequence[Group], budget: int) -> MicroBatch:
        """The largest micro-batch that a rank would have if all these groups were its own."""
        first, *_ = self.collator.cut(self.collator.costs(groups), budget)
        return self.collate([groups[cost.position] for cost in first])
