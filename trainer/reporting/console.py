"""The progress display."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from shardrun.trainer.run.progress import Activity, watching
from shardrun.trainer.util.text_table import visible
from shardrun.trainer.util.units import format_duration, format_size

_SLOW_SECONDS = 2
_PLAIN_LINE_SECONDS = 10


class ProgressDisplay:
    """Shows one live progress line on a terminal, and a plain line now and then on any other stream."""

    def __init__(self, stream: TextIO) -> None:
        self._console = Console(
            file=stream, force_jupyter=False, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._live = stream.isatty()
        self._bar: Progress | None = None
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self._printed_at = self._step_printed_at = -float("inf")
        self._is_stderr = stream is sys.stderr
        self._lock = threading.RLock()  # Activities are drawn from a thread.
        self._steps: tuple[int, int | None] = (0, None)
        self._step_line, self._is_busy = "", False
        self._announced: set[str] = set()

    def say(self, text: str) -> None:
        """Print a message, above the live line if there is one."""
        with suppress(OSError, SystemExit):  # A closed terminal or pipe is no reason to lose a run.
            self._console.print(visible(text))

    def step(self, record: dict[str, Any], total_steps: int) -> str:
        """Show the progress after a step, and return the line for the log."""
        step = record["step"]
        self._recent.append((record["tokens"], record["seconds"]))
        tokens, seconds = (sum(column) for column in zip(*self._recent, strict=True))
        left = format_duration((total_steps - step) * seconds / len(self._recent))
        accuracy = f"reward accuracy {record['reward_accuracy']:.2f}  " if "reward_accuracy" in record else ""
        line = (
            f"step {step}/{total_steps}  loss {record['loss']:.4f}  {accuracy}{tokens / seconds:,.0f} tokens/s  "
            f"memory {format_size(record['peak_memory'])}  {left} left"
        )
        if self._live:
            with self._lock, suppress(OSError, SystemExit):
                self._steps, self._step_line = (step, total_steps), line
                self._draw(line)
        elif step == total_steps or time.monotonic() - self._step_printed_at >= _PLAIN_LINE_SECONDS:
            self._printed_at = self._step_printed_at = time.monotonic()
            self.say(line)
        return line

    def activity(self, current: Activity | None) -> None:
        """Show work other than a step. With None, the live line shows the last step again."""
        with self._lock, suppress(OSError, SystemExit):
            if self._live and current:
                self._draw(str(current))
            elif self._live and not self._step_line:
                self.close()
            elif self._live and self._is_busy:
                self._draw(self._step_line)
            elif current and self._is_due(current):
                self._printed_at = time.monotonic()
                self._announced.add(current.title)
                self.say(str(current))
            self._is_busy = current is not None

    def _is_due(self, current: Activity) -> bool:
        """Whether to print a line for this activity. Quick work is announced at most once, and slow work repeatedly."""
        now = time.monotonic()
        is_slow = now - current.started >= _SLOW_SECONDS
        if current.title not in self._announced:
            return current.is_outermost or is_slow
        return is_slow and now - self._printed_at >= _PLAIN_LINE_SECONDS

    def _draw(self, line: str) -> None:
        if self._bar is None:
            self._bar = Progress(
                BarColumn(12), TextColumn("{task.description}", markup=False), console=self._console,
                auto_refresh=False, redirect_stdout=False, redirect_stderr=self._is_stderr, transient=True,
            )  # fmt: skip
            self._bar.add_task(visible(line), total=None)
            self._bar.start()
            self._console.show_cursor()  # A killed run could not bring it back.
        done, total = self._steps
        self._bar.update(
            self._bar.task_ids[0], completed=done, total=total, description=visible(line), refresh=True
        )

    def close(self) -> None:
        """End the live line. A step's line stays on the screen."""
        with self._lock:
            if self._bar:
                with suppress(OSError, SystemExit):
                    self._bar.live.transient = not self._step_line
                    self._bar.stop()
            self._bar, self._step_line = None, ""


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show this process's activities on stderr within the block."""
    display = ProgressDisplay(sys.stderr)
    with closing(display), watching(display.activity):
        yield
