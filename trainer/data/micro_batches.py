"""Cutting a step's examples into ranks and micro-batches. Nothing here changes what is learned."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Item(NamedTuple):
    """One example, as far as its cost goes."""

    position: int
    own: int
    """Tokens computed for it alone."""
    group: int = -1
    prefix: int = 0
    """Tokens computed once for the members of its group that run together."""
    extra_work: float = 0.0
    """Work besides that, in tokens: the output head's, and attention's in a long example."""


@dataclass
class _Bin:
    items: list[Item] = field(default_factory=list)
    groups: set[int] = field(default_factory=set)
    tokens: int = 0
    extra_work: float = 0.0

    def tokens_with(self, item: Item) -> int:
        return self.tokens + item.own + (0 if item.group in self.groups else item.prefix)

    def add(self, item: Item) -> None:
        self.tokens = self.tokens_with(item)
        self.extra_work += item.extra_work
        self.items.append(item)
        self.groups.add(item.group)


def _largest_first(items: Sequence[Item]) -> list[Item]:
    return sorted(items, key=lambda item: (-item.own - item.prefix - item.extra_work, item.position))


def share_out(items: Sequence[Item], world_size: int) -> list[list[Item]]:
    """Each example, from the largest down, goes to the rank that would then have the least to do."""
    ranks = [_Bin() for _ in range(world_size)]
    for item in _largest_first(items):
        min(ranks, key=lambda rank: rank.tokens_with(item) + rank.extra_work).add(item)
    return [rank.items for rank in ranks]


def pack(items: Sequence[Item], budget: int) -> list[list[Item]]:
    """Micro-batches for examples laid end to end, the largest first, so that a lack of memory shows early."""
    bins: list[_Bin] = []
    for item in _largest_first(items):
        fitting = [bin_ for bin_ in bins if bin_.tokens_with(item) <= budget]
        cheapest = min(fitting, key=lambda bin_: bin_.tokens_with(item) - bin_.tokens, default=None)
        # Computing a long prefix again in a fresh micro-batch gives the rest of its group room to join.
        if cheapest is None or (item.group not in cheapest.groups and item.prefix > item.own):
            cheapest = _Bin()
            bins.append(cheapest)
        cheapest.add(item)
    return [bin_.items for bin_ in sorted(bins, key=lambda bin_: -bin_.tokens)]


def stack(items: Sequence[Item], budget: int, multiple: int = 1, unpadded: bool = False) -> list[list[Item]]:
    """Micro-batches for padded examples: runs of similar length, cut where that saves the most padding.

    With `unpadded`, only the attention sees the padding, which then costs a part of a real token.
    """
    ordered = sorted(items, key=lambda item: (-item.own, item.position))
    memory_share, time_share = (0.5, 0.1) if unpadded else (1, 1)
    launch_cost = budget / 8  # What one more forward pass costs, in tokens.
    cost, ends = [0.0] * (len(ordered) + 1), [0] * len(ordered)
    for start in reversed(range(len(ordered))):
        width = -(-ordered[start].own // multiple) * multiple
        real = 0
        cuts: list[tuple[float, int]] = []
        for end in range(start + 1, len(ordered) + 1):
            real += ordered[end - 1].own
            padding = width * (end - start) - real
            if cuts and real + padding * memory_share > budget:
                break
            cuts.append((cost[end] + launch_cost + real + padding * time_share, end))
        cost[start], ends[start] = min(cuts)
    batches, start = [], 0
    while start < len(ordered):
        batches.append(ordered[start : ends[start]])
        start = ends[start]
    return sorted(batches, key=lambda batch: -len(batch) * batch[0].own)
