"""This process's rank and device, and collectives for small Python values."""

import copy
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from shardrun.trainer.config.plan import DeviceKind
from shardrun.trainer.distributed.device_check import find_device
from shardrun.trainer.distributed.joining import COLLECTIVE_TIMEOUT, join_ranks
from shardrun.trainer.util.errors import UserError

T = TypeVar("T")


class Ranks:
    """This process's rank, world size and device, with collectives that run on a gloo group of their own.

    Creating one is a collective that waits about `join_seconds` for the other ranks. If any rank lacks a
    working device of the `planned` kind, all of them raise the same `UserError`.
    """

    def __init__(self, planned: DeviceKind | None = None, join_seconds: float = 600) -> None:
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        distributed = "RANK" in os.environ and "MASTER_ADDR" in os.environ
        found = find_device(planned, int(os.environ.get("LOCAL_RANK", 0)) if distributed else 0, distributed)
        self.store: dist.Store | None = None
        """The key-value store through which the ranks met."""
        if distributed and not dist.is_initialized():
            self.store = join_ranks(found, join_seconds)
        elif found.problem:
            raise UserError(found.problem)
        cuda = found.kind == "cuda"
        # Without cpu=True, Accelerate would take each CPU rank for a job of its own.
        state = PartialState(cpu=not cuda and dist.is_initialized())
        self.rank: int = state.process_index
        self.world_size: int = state.num_processes
        self.local_rank: int = state.local_process_index
        self.device: torch.device = state.device
        if self.device.type != "mps":
            self.device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
        started = int(os.environ.get("WORLD_SIZE", 1)) if dist.is_initialized() else 1
        if self.world_size != started:
            raise RuntimeError(f"{started} ranks were started, but Accelerate sees {self.world_size}.")
        # On a separate CPU group, these collectives neither wait for the GPU nor queue behind gradients.
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT) if started > 1 else None
        self.last_beat = time.monotonic()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def for_thread(self) -> "Ranks":
        """Returns a copy with a new gloo group, so that another thread can run collectives. A collective."""
        twin = copy.copy(self)
        if self._group is not None:
            twin._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        return twin

    def beat(self) -> None:
        """Records a heartbeat, which tells the watchdog that this rank is making progress."""
        self.last_beat = time.monotonic()

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's picklable value, in rank order. A collective."""
        values: list[Any] = [value] * self.world_size
        if self._group is not None:
            dist.all_gather_object(values, value, group=self._group)
        self.beat()
        return values

    def first_found(self, finding: str | None) -> str | None:
        """Returns the finding of the lowest rank that has one, on every rank. A collective."""
        return next(filter(None, self.all_gather(finding)), None)

    def gather(self, value: T) -> list[T]:
        """Returns every rank's picklable value on rank 0, in rank order, and an empty list elsewhere. A collective."""
        values: list[Any] = [value] * self.world_size if self.is_main else []
        if self._group is not None:
            dist.gather_object(value, values or None, dst=0, group=self._group)
        self.beat()
        return values

    def all_reduce(self, sums: Mapping[str, float], maxima: Mapping[str, float] = {}) -> dict[str, float]:
        """Adds up `sums` and takes the largest of `maxima` over all ranks, by name, in one collective.

        Every rank must give the same names in the same order, and all get the very same result.
        """
        mine = torch.tensor([*sums.values(), *maxima.values()], dtype=torch.float64)
        rows = [mine]
        if self._group is not None:
            rows = [torch.empty_like(mine) for _ in range(self.world_size)]
            dist.all_gather(rows, mine, group=self._group)
        self.beat()
        table = torch.stack(rows)  # (ranks, names)
        reduced = torch.cat([table[:, : len(sums)].sum(dim=0), table[:, len(sums) :].amax(dim=0)])
        return dict(zip([*sums, *maxima], reduced.tolist(), strict=True))

    def reduce_on_device(self, values: Sequence[float], largest: bool = False) -> list[float]:
        """Adds up each value over all ranks, or takes the `largest`. A collective.

        It runs on the devices' own group, whose latency hardly grows with the world size, and waits for the device.
        """
        if self._group is None:
            return list(values)
        result = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(result, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM)
        return result.tolist()

    def broadcast(self, value: T) -> T:
        """Returns rank 0's picklable value on every rank. A collective."""
        holder = [value]
        if self._group is not None:
            dist.broadcast_object_list(holder, src=0, group=self._group)
        self.beat()
        return holder[0]

    def barrier(self) -> None:
        self.all_reduce({"ranks": 1})
