"""Measures this rank's memory, and enforces the job's limits on it."""

import ctypes
import gc
import resource
import sys
from pathlib import Path
from typing import Any

import psutil
import torch

from shardrun.trainer.config.plan import Plan
from shardrun.trainer.planning.memory.estimate import HEAP_BLOCK_BYTES, returns_freed_memory
from shardrun.trainer.util.units import format_size

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HEAP_GROWTH = 1.05


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error is a failed allocation, on any device or on the host."""
    phrases = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def _trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def release_memory() -> None:
    """Collects garbage, and returns CUDA's cached blocks and glibc's free heap to the system."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    _trim_heap()


def _return_freed_memory_at_once() -> None:
    """Stops glibc from keeping freed tensors for reuse, which is faster but can add a third to the peak."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**18)


def _keep_freed_memory() -> None:
    """Makes glibc keep a step's freed gradients, so that the next step need not fault their pages in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, HEAP_BLOCK_BYTES)  # Setting the other stops this one from growing to it.


class MemoryWatch:
    """Tracks this rank's peak memory, and enforces `execution.memory_limit` and `execution.host_memory_limit`.

    Creating one configures the process's allocators for the plan.
    """

    def __init__(self, device: torch.device, plan: Plan) -> None:
        self._device, self._process, self._mps_peak = device, psutil.Process(), 0
        self._resident_limit = plan.memory_limit if device.type == "cpu" else None
        self._private_limit = plan.host_memory_limit and plan.host_memory_limit // plan.processes_per_node
        self._heap_ceiling, self._just_trimmed = plan.memory.peak * _HEAP_GROWTH, False
        recomputing = bool(plan.gradient_checkpointing or plan.selective_checkpointing or plan.tile_tokens)
        frugal = returns_freed_memory(plan, bool(plan.memory_limit), recomputing)
        if plan.host_memory_limit or (device.type == "cpu" and frugal):
            _return_freed_memory_at_once()
        elif device.type == "cpu" and plan.parameters.trainable == plan.parameters.total:
            _keep_freed_memory()
        if plan.memory_limit and device.type == "cuda":
            # torch caps only its own allocator, so the context's and the libraries' part comes off first.
            free, total = torch.cuda.mem_get_info(device)
            outside = min(total - free - torch.cuda.memory_reserved(device), 2**30)
            torch.cuda.set_per_process_memory_fraction(max(plan.memory_limit - outside, 1) / total, device)
        elif plan.memory_limit and device.type == "mps":
            torch.mps.set_per_process_memory_fraction(plan.memory_limit / torch.mps.recommended_max_memory())

    def _excess(self) -> str | None:
        usage = self._process.memory_info()
        if self._resident_limit and usage.rss > self._resident_limit:
            return f"{format_size(usage.rss)} is resident, above execution.memory_limit"
        private = usage.rss - getattr(usage, "shared", 0)
        if self._private_limit and private > self._private_limit:
            return f"this rank holds {format_size(private)}, above its share of execution.host_memory_limit"
        return None

    def check(self, *_: Any) -> None:
        """Raises `torch.OutOfMemoryError` if host memory is over its limit.

        No allocator enforces that limit, so the engine calls this between layers.
        """
        if self._device.type == "mps":
            self._mps_peak = max(self._mps_peak, torch.mps.driver_allocated_memory())
        if (self._resident_limit or self._private_limit) and self._excess():
            release_memory()
            if excess := self._excess():
                raise torch.OutOfMemoryError(f"Out of memory: {excess}.")

    def after_step(self) -> None:
        """Trims a CPU rank's heap once fragmentation from varying micro-batch shapes takes it past the prediction."""
        if self._device.type != "cpu":
            return
        resident = self._process.memory_info().rss
        over = resident > self._heap_ceiling
        if over and self._just_trimmed:
            # One step needs this much, so trimming below it would only cost page faults.
            self._heap_ceiling, over = resident * _HEAP_GROWTH, False
        if over:
            _trim_heap()
        self._just_trimmed = over

    def peak_bytes(self) -> int:
        """This process's peak so far: reserved memory on a GPU, and resident memory on a CPU."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_reserved(self._device)
        if self._device.type == "mps":
            return self._mps_peak
        if sys.platform == "linux":
            # Unlike getrusage, this does not carry over the peak of the process that started us.
            status = Path("/proc/self/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
