"""One file for each way of spreading a model over ranks, with its class as `BACKEND`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardrun.trainer.backends.base import Backend


def backend_class(name: str) -> type[Backend]:
    """The stages of ZeRO share a file."""
    return import_module(f"{__name__}.{name.rstrip('123')}").BACKEND
