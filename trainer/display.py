"""Progress for a person: one live line on a terminal, plain lines anywhere else."""

import time
from collections import deque
from contextlib import suppress
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from shardrun.trainer.config.units import format_duration, format_size

_PLAIN_LINE_SECONDS = 10


class Display:
    def __init__(self, stream: TextIO) -> None:
        self._console = Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._live = stream.isatty()
        self._bar: Progress | None = None
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self._printed_at = -float("inf")

    def say(self, text: str) -> None:
        with suppress(OSError, SystemExit):  # A closed terminal or pipe is no reason to lose a run.
            self._console.print(text)

    def step(self, record: dict[str, Any], total_steps: int) -> str:
        """Returns the line, for the log."""
        step = record["step"]
        self._recent.append((record["tokens"], record["seconds"]))
        tokens, seconds = (sum(column) for column in zip(*self._recent, strict=True))
        left = format_duration((total_steps - step) * seconds / len(self._recent))
        line = (
            f"step {step}/{total_steps}  loss {record['loss']:.4f}  {tokens / seconds:,.0f} tokens/s  "
            f"memory {format_size(record['peak_memory'])}  {left} left"
        )
        if self._live:
            with suppress(OSError, SystemExit):
                self._draw(line, step, total_steps)
        elif step == total_steps or time.monotonic() - self._printed_at >= _PLAIN_LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(line)
        return line

    def _draw(self, line: str, step: int, total_steps: int) -> None:
        if self._bar is None:
            self._bar = Progress(
                BarColumn(12), TextColumn("{task.description}"), console=self._console,
                auto_refresh=False, redirect_stdout=False, redirect_stderr=False,
            )  # fmt: skip
            self._bar.add_task(line, total=total_steps)
            self._bar.start()
            self._console.show_cursor()  # A killed run could not bring it back.
        self._bar.update(self._bar.task_ids[0], completed=step, description=line, refresh=True)

    def close(self) -> None:
        if self._bar:
            with suppress(OSError, SystemExit):
                self._bar.stop()
            self._bar = None
