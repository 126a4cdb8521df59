"""FSDP2: each rank holds a shard of the weights, gradients and optimizer state, and gathers one layer at a time."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from shardrun.trainer.backends.base import Given
from shardrun.trainer.backends.gradient_norm import squared_norm
from shardrun.trainer.backends.pinning import may_pin
from shardrun.trainer.backends.shards import FullTensor, Shard
from shardrun.trainer.backends.single import Single
from shardrun.trainer.distributed.mesh import weight_mesh

T = TypeVar("T")


def _reshards_after_forward() -> bool:
    return os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower() != "false"


class Fsdp(Single):
    """Shards each block with `fully_shard` as it reaches the device, so no rank ever holds the whole model.

    With a `shard_group` below the world size, each such group holds a copy, and the copies are data parallel.
    """

    in_lockstep = True
    _keeps_gathered = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # On a GPU, FSDP copies 16-bit floats through fp32, which turns every NaN into one bit pattern.
        # Integers would be safe too, but torch 2.11 does not shard them as they are.
        self.packed_dtype = torch.float32
        self._mesh = weight_mesh(self.ranks, self._plan.shard_group or self.ranks.world_size)

    def _wrap(self, blocks: Iterable[nn.Module]) -> None:
        # Accelerate's own wrapping needs the whole model first, and does nothing on CPU ranks.
        device = self.ranks.device
        options: dict[str, Any] = {"mesh": self._mesh}
        cast = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # Packed bits must not be cast. Their layers' adapters are then gathered in fp32, and autocast.
        in_layers = cast if self.job.model.quantization == "none" else MixedPrecisionPolicy()
        if self._plan.offload != "none" and device.type != "cpu":
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=may_pin(self._plan))
        reshard = _reshards_after_forward()
        for block in blocks:
            if block is self.model:
                # Embeddings, the last norm and the head stay gathered from forward to backward.
                fully_shard(self.wrapped, mp_policy=cast, **options)
            else:
                fully_shard(block, reshard_after_forward=reshard, mp_policy=in_layers, **options)

    @contextmanager
    def gathered(self, block: nn.Module, parameters: list[nn.Parameter]) -> Iterator[None]:
        unit: Any = self.wrapped if block is self.model else block
        unit.unshard()
        yield
        unit.reshard()

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        # Putting off the reduction keeps full gradients on each rank, which only adapters can afford.
        if self.job.lora:
            self.wrapped.set_requires_gradient_sync(last)
        elif self._plan.offload == "none":  # The sum over the copies can wait, with the shards on the device.
            self.wrapped.set_requires_all_reduce(last)
        return nullcontext()

    def infer(self, function: Callable[[Any, Given], T], inputs: Given) -> T:
        result = super().infer(function, inputs)
        if not self._keeps_gathered:
            self.wrapped.reshard()  # No backward pass follows to do it.
        return result

    @contextmanager
    def keeping_gathered(self) -> Iterator[None]:
        layers = [module for module in self.model.modules() if isinstance(module, FSDPModule)]
        for layer in layers:
            layer.set_reshard_after_forward(False, recurse=False)
        self._keeps_gathered = True
        yield
        self._keeps_gathered = False
        for layer in layers:
            layer.set_reshard_after_forward(_reshards_after_forward(), recurse=False)
            layer.reshard()
        self.wrapped.reshard()

    def _gradients(self) -> list[Tensor]:
        return [gradient.to_local() for gradient in super()._gradients() if isinstance(gradient, DTensor)]

    def _norm(self, gradients: list[Tensor]) -> float:
        squares = squared_norm(gradients).to(self.ranks.device)
        dist.all_reduce(squares, group=self._mesh.get_group(self._mesh.ndim - 1))
        return float(squares.sqrt())

    def _shard_of(self, held: Tensor) -> Shard:
        assert isinstance(held, DTensor)
        rows, replica, replicas = range(len(held)), 0, 1
        mesh = held.device_mesh
        for axis, placement in enumerate(held.placements):
            at, count = mesh.get_local_rank(axis), mesh.size(axis)
            if placement.is_replicate():
                replica, replicas = replica * count + at, replicas * count
            else:
                assert placement.is_shard(0), "Only a range of rows is a range of elements."
                chunk = math.ceil(len(rows) / count)
                rows = rows[at * chunk : (at + 1) * chunk]
        width = math.prod(held.shape[1:])
        elements = range(rows.start * width, rows.stop * width)
        return Shard(tuple(held.shape), held.dtype, elements, held.to_local().flatten, replica, replicas)

    def _like(self, parameter: Any, values: FullTensor) -> Tensor:
        """This rank's shard of `values`, as a DTensor that is laid out like `parameter`."""
        result = torch.zeros_like(parameter)
        shard = self._shard_of(result)
        shard.values().copy_(values.read(shard.elements))
        return result


BACKEND = Fsdp
