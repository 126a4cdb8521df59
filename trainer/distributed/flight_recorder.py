"""Reads torch's flight recorder, the log of this rank's recent collectives, while the rank seems to hang.

torch dumps it only when a collective times out, and the watchdog ends the run long before that.
"""

import json
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")

_PATIENCE_SECONDS = 10


log = logging.getLogger(__name__)


def _guarded(function: Callable[[], T]) -> T | None:
    """Calls `function` in a thread, since the GPU driver may be what hangs. Returns None on an error or a timeout."""
    results: list[T] = []

    def call() -> None:
        try:
            results.append(function())
        except Exception:  # torch's recorder is a private interface, and the hang is what must be reported.
            log.warning("The flight recorder could not be read", exc_info=True)

    thread = threading.Thread(target=call, name="flight recorder", daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    return results[0] if results else None


def _dump(device: torch.device, suffix: str = "") -> bytes:
    """Returns NCCL's or gloo's flight record. torch has no public way to read either."""
    name = "_dump_nccl_trace" if device.type == "cuda" else "_dump_fr_trace"
    return getattr(torch._C._distributed_c10d, name + suffix)()


def unfinished_collective(device: torch.device) -> str | None:
    """The oldest collective that this rank has queued and that has not ended, such as `nccl:all_reduce 12`."""
    entries = _guarded(lambda: json.loads(_dump(device, "_json")).get("entries", [])) or []
    waiting = (entry for entry in entries if not entry["retired"] and entry["state"] != "completed")
    return next((f"{entry['profiling_name']} {entry['collective_seq_id']}" for entry in waiting), None)


def write_trace(device: torch.device, file: Path) -> None:
    """Writes the flight record in the format that `torchfrtrace` reads. Errors are ignored."""

    def write() -> None:
        trace = _dump(device)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(trace)

    _guarded(write)
