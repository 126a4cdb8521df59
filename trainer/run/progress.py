"""What this process is busy with, so that no long wait is silent.

Slow code names itself with `activity`, and says how far it is with `report` or `counted`. As with logging, that shows
nothing by itself: a command or a rank passes its display to `watching`.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from shardrun.trainer.util.units import format_duration

T = TypeVar("T")

_TICK_SECONDS = 0.25


@dataclass
class Activity:
    """Work in progress, such as loading the model."""

    title: str
    is_outermost: bool
    detail: str = ""
    """How far it is, such as `3 of 30 layers`."""
    started: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        seconds = time.monotonic() - self.started
        text = f"{self.title}: {self.detail}" if self.detail else self.title
        return f"{text} ({format_duration(seconds)})" if seconds >= 1 else text


Show = Callable[[Activity | None], None]
"""A display, which is called with the innermost activity, or with None when there is none."""

_activities: list[Activity] = []
_displays: list[Show] = []
_lock = threading.RLock()
# A child that was forked in the middle of a draw would inherit a locked stream.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _refresh() -> None:
    with _lock:
        if _displays:
            _displays[-1](_activities[-1] if _activities else None)


@contextmanager
def activity(title: str) -> Iterator[None]:
    """Name the work that the block does. Call it from the main thread."""
    with _lock:
        _activities.append(Activity(title, not _activities))
    try:
        _refresh()
        yield
    finally:
        with _lock:
            _activities.pop()
        _refresh()


def report(detail: str) -> None:
    """Say how far the innermost activity is, if there is one."""
    for current in _activities[-1:]:
        current.detail = detail


def counted(items: Iterable[T], total: int, unit: str) -> Iterator[T]:
    """Yields the items, and appends the count of those that are done to the current activity's detail."""
    outer = _activities[-1].detail if _activities else ""
    prefix = f"{outer}; " if outer else ""
    for done, item in enumerate(items):
        report(f"{prefix}{done:,} of {total:,} {unit}")
        yield item
    report(outer)


@contextmanager
def watching(show: Show, ticking: bool = True) -> Iterator[None]:
    """Call `show` when an activity begins or ends and, if `ticking`, several times a second from a thread."""
    ended = threading.Event()

    def tick() -> None:
        while not ended.wait(_TICK_SECONDS):
            _refresh()

    _displays.append(show)
    if ticking:
        threading.Thread(target=tick, name="progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        with _lock:
            _displays.remove(show)
