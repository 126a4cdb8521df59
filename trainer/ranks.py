"""This process among the run's ranks: who it is, its device, and small exchanges with the others."""

import datetime
import os
import time
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

T = TypeVar("T")

# Hangs are the watchdog's to catch: it can tell them from one rank's long, lawful work.
_COLLECTIVE_TIMEOUT = datetime.timedelta(days=1)


class Ranks:
    def __init__(self) -> None:
        cuda = torch.cuda.is_available()
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if "RANK" in os.environ and "MASTER_ADDR" in os.environ and not dist.is_initialized():
            if cuda:
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            if self.local_world_size == int(os.environ["WORLD_SIZE"]) and os.uname().sysname == "Linux":
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group("nccl" if cuda else "gloo", timeout=_COLLECTIVE_TIMEOUT)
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
        # A group of its own on the CPU: these exchanges neither wait for the GPU nor queue behind gradients.
        self._group = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT) if started > 1 else None
        self.last_beat = time.monotonic()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def beat(self) -> None:
        """Tells the watchdog that this rank is getting on."""
        self.last_beat = time.monotonic()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self._group is not None:
            dist.all_gather_object(values, value, group=self._group)
        self.beat()
        return values

    def gather_numbers(self, *numbers: float) -> torch.Tensor:
        """One row for each rank, in a single collective."""
        mine = torch.tensor(numbers, dtype=torch.float64)
        rows = [torch.empty_like(mine) for _ in range(self.world_size)]
        if self._group is not None:
            dist.all_gather(rows, mine, group=self._group)
        self.beat()
        return torch.stack(rows) if self._group is not None else mine[None]

    def from_first(self, value: T) -> T:
        holder = [value]
        if self._group is not None:
            dist.broadcast_object_list(holder, src=0, group=self._group)
        self.beat()
        return holder[0]

    def wait_for_all(self) -> None:
        self.gather_numbers(0)
