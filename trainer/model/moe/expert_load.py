"""Counts how many of a step's tokens each expert is given."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.model.moe.experts import Experts


class ExpertLoad:
    """Sums the routers' choices over micro-batches and ranks, so that the result does not depend on the plan.

    Padding is not counted, and a shared prefix counts once for each example that has it.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        layers = [module for module in model.modules() if isinstance(module, Experts)]
        self._ranks, self._sizes = ranks, [layer.count for layer in layers]
        self._counts = torch.zeros(sum(self._sizes), dtype=torch.int64, device=ranks.device)
        self._inputs: Inputs | None = None
        self._routed: Counter[int] = Counter()
        """How many of the current inputs' tokens each layer has routed. A tiled layer routes them in parts."""
        for index, counts in enumerate(self._counts.split(self._sizes) if layers else ()):
            layers[index].on_routing = torch.compiler.disable(partial(self._add, index, counts))

    def _add(self, layer: int, counts: Tensor, chosen: Tensor) -> None:
        if self._inputs is None:
            return
        start, self._routed[layer] = self._routed[layer], self._routed[layer] + len(chosen)
        copies = self._inputs.token_counts.flatten()[start : start + len(chosen)]
        if len(copies) != len(chosen):
            copies = chosen.new_ones(len(chosen))
        counts.scatter_add_(0, chosen.flatten(), copies.reshape(-1, 1).expand_as(chosen).flatten())

    @contextmanager
    def counting(self, inputs: Inputs | None) -> Iterator[None]:
        """Counts the forward passes made inside on these inputs, unless they are None."""
        self._inputs, self._routed = inputs, Counter()
        try:
            yield
        finally:
            self._inputs = None

    def reset(self) -> None:
        self._counts.zero_()

    def summary(self) -> dict[str, float]:
        """The step event's fields for all that was counted since `reset`. Empty without experts. A collective."""
        if not self._sizes:
            return {}
        counts = self._counts.clone()
        if self._ranks.world_size > 1:
            dist.all_reduce(counts)
        layers = counts.cpu().double().split(self._sizes)
        return {
            "expert_imbalance": sum(float(each.max() / each.mean()) for each in layers) / len(layers),
            "idle_experts": float((torch.cat(layers) == 0).double().mean()),
        }
