"""Timing the work of a device, which on a GPU runs behind the host that queues it."""

import time
from typing import Any

import torch


class Stopwatch:
    """Adds up the time from the latest `start` to each `stop`. On a GPU it uses CUDA events."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._started: Any = None
        self._spans: list[tuple[Any, Any]] = []
        self._seconds = 0.0

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def start(self) -> None:
        self._started = self._now()

    def stop(self) -> None:
        """Ends the span, if one was started."""
        if self._started is not None:
            self._spans.append((self._started, self._now()))
        self._started = None

    def seconds(self) -> float:
        """The total so far. It waits for the device to reach the last `stop`."""
        for start, end in self._spans:
            if self._on_gpu:
                end.synchronize()
                self._seconds += start.elapsed_time(end) / 1000
            else:
                self._seconds += end - start
        self._spans.clear()
        return self._seconds
