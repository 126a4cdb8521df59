"""Reads metrics.jsonl, which a kill, a full disk or an editor may have damaged."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardrun.trainer.run import migrations
from shardrun.trainer.util.errors import UserError

Event = dict[str, Any]

STEP_FIELDS = frozenset((
    "event", "time", "step", "loss", "learning_rate", "grad_norm", "tokens", "labels", "seconds", "peak_memory",
    "computed_tokens", "data_wait_seconds", "rank_wait_seconds", "flops_utilization", "loss_scale", "skipped",
))  # fmt: skip
"""The fields of a step event that are not its objective's metrics."""

_NUMBER = (int, float)
_SCORE = (int, float, type(None))
# The fields that readers count on, for each kind of event.
_FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "start": {"step": (int,)},
    "stage": {"name": (str,), "seconds": _NUMBER},
    "step": {"step": (int,), "loss": _SCORE, "tokens": _NUMBER, "labels": _NUMBER, "seconds": _NUMBER},
    "eval": {"step": (int,)},
    "mark": {"step": (int,)},
    "save": {"seconds": _NUMBER, "blocked_seconds": _NUMBER},
    "requeue": {"step": (int,), "reason": (str,)},
}
_LINE_START = b'{"event": '


@dataclass
class EventLog:
    """The contents of metrics.jsonl."""

    events: list[Event] = field(default_factory=list)
    stray_line: int | None = None
    """The number of the first line that is JSON, but not an event."""
    is_edited: bool = False
    """Whether the file has a line that is neither one of shardrun's events nor a truncated one."""


def _is_whole(event: Event) -> bool:
    kind = event["event"]
    fields = {"time": _NUMBER, **_FIELDS.get(kind, {})}
    if kind in ("step", "eval", "mark"):
        fields = dict.fromkeys(event.keys() - {"event"}, _SCORE) | fields
    return all(name in event and isinstance(event[name], types) for name, types in fields.items())


def read_log(file: Path) -> EventLog:
    """Read the whole events of a file, in order. A missing file has none."""
    log = EventLog()
    try:
        lines = file.read_bytes().splitlines()
    except FileNotFoundError:
        return log
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Restore it or delete it.") from None
    for number, line in enumerate(lines, start=1):
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            # A kill or a full disk can cut a line short, and a power cut can leave zeros in its place.
            log.is_edited |= not _LINE_START.startswith(line.strip(b"\0 ")[: len(_LINE_START)])
            continue
        if not isinstance(event, dict) or not isinstance(event.get("event"), str):
            log.stray_line, log.is_edited = log.stray_line or number, True
        elif _is_whole(event := migrations.event_values(event)):
            log.events.append(event)
        else:
            log.is_edited = True
    return log
