"""FSDP2: each rank holds a slice of every weight, gradient and moment, and gathers one layer at a time."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from shardrun.trainer.backends.base import Inputs
from shardrun.trainer.backends.single import Single

T = TypeVar("T")


class Fsdp(Single):
    in_lockstep = True

    def _wrap(self, blocks: Iterable[nn.Module]) -> None:
        # Accelerate's own wrapping needs the whole model first, and does nothing on CPU ranks.
        device = self.ranks.device
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (self.ranks.world_size,)),
            "mp_policy": MixedPrecisionPolicy(
                self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
            ),
        }
        if self.plan.offload != "none" and device.type != "cpu":
            options["offload_policy"] = CPUOffloadPolicy()
        reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower() != "false"
        for block in blocks:
            if block is self.model:
                # Embeddings, the last norm and the head stay gathered from forward to backward.
                fully_shard(self.wrapped, **options)
            else:
                fully_shard(block, reshard_after_forward=reshard, **options)

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        # Holding gradients back keeps them whole on each rank, which only adapters can afford.
        if self.job.lora:
            self.wrapped.set_requires_gradient_sync(last)
        return nullcontext()

    def infer(self, function: Callable[[Any, Inputs], T], inputs: Inputs) -> T:
        result = super().infer(function, inputs)
        self.wrapped.reshard()  # No backward pass follows to do it.
        return result

    def _gradients(self) -> list[Tensor]:
        return [gradient.to_local() for gradient in super()._gradients() if isinstance(gradient, DTensor)]

    def _norm(self, gradients: list[Tensor]) -> float:
        squares = torch.nn.utils.get_total_norm(gradients).to(self.ranks.device, torch.float64).square()
        dist.all_reduce(squares)
        return float(squares.sqrt())

    def read(self, name: str, key: str) -> Tensor:
        shard = super().read(name, key).to(self.ranks.device)
        assert isinstance(shard, DTensor)
        return shard.full_tensor()

    def _like(self, parameter: Any, values: Tensor) -> Tensor:
        result = torch.zeros_like(parameter)
        assert isinstance(result, DTensor)
        local = result.to_local()
        start = self.ranks.rank * -(-len(values) // self.ranks.world_size)
        local.copy_(values[start : start + len(local)])
        return result


BACKEND = Fsdp
