"""Times and sizes as Slurm writes them."""

import math
import re

from shardrun.trainer.util.units import parse_duration

_CLOCK = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_MEMORY = re.compile(r"(\d+)([kmgt]?)b?", re.IGNORECASE)


def parse_time(text: str) -> int | None:
    """Returns the seconds in a limit such as `30` (minutes), `4:00` (minutes and seconds) or `4h`. None is no limit."""
    if text.lower() in ("infinite", "unlimited", "0"):
        return None
    match = _CLOCK.fullmatch(text)
    if match is None:
        return math.ceil(parse_duration(text))
    days, *clock = match.groups()
    parts = [int(part) for part in clock if part is not None]
    units = (3600, 60, 1) if days is not None or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False)) or None


def format_time(seconds: int) -> str:
    days, rest = divmod(seconds, 86400)
    clock = f"{rest // 3600:02d}:{rest // 60 % 60:02d}:{rest % 60:02d}"
    return f"{days}-{clock}" if days else clock


def parse_memory_mib(text: str) -> int:
    """Parse a size such as `64G` into MiB. As in Slurm, a bare number is MiB."""
    match = _MEMORY.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 64G")
    return math.ceil(int(match[1]) * 1024 ** ("kmgt".index(match[2].lower() or "m") - 1))
