"""Requests to save and stop: a signal, or the run's stop file. Handlers only set a flag."""

import signal
from typing import Any

from shardrun.trainer.config.run_folder import RunFolder


class Stopped(Exception):
    """Raised on every rank at once, when they have agreed to leave an evaluation unfinished."""


class StopRequest:
    def __init__(self, run: RunFolder, at_step: int | None = None) -> None:
        self._run, self.at_step, self._signalled = run, at_step, False

    def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, self._note)

    def _note(self, *_: Any) -> None:
        self._signalled = True

    def is_made(self, look_at_file: bool) -> bool:
        """One rank looks at the file: the ranks pool their answers anyway."""
        return self._signalled or (look_at_file and self._run.stop_file.exists())
