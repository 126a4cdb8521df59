"""Requests to save and stop: a signal, or the run's stop file. Handlers only set a flag."""

import signal
from typing import Any

from shardrun.trainer.run.folder import RunFolder


class Stopped(Exception):
    """Raised on every rank at once, when they have agreed to stop in the middle of an evaluation."""


def stop_arguments(step: int | None, with_score: bool = False) -> list[str]:
    """Returns the ranks' arguments to save and stop after `step` and, with `with_score`, to evaluate there."""
    score = ["--score-at-stop"] if with_score else []
    return [*score, "--stop-at-step", str(step)] if step else []


class StopRequest:
    """Whether this rank has been asked to save and stop, and the step at which it must in any case."""

    def __init__(self, run: RunFolder, at_step: int | None = None, with_score: bool = False) -> None:
        self._run, self.at_step, self._signalled = run, at_step, False
        self.with_score = with_score
        """Whether the held-out rows are scored at that step, for a sweep."""

    def listen(self) -> None:
        """Install handlers that treat SIGTERM, SIGINT and SIGUSR1 as a request to stop."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, self._note)
        # The launcher starts `accelerate launch` with SIGTERM blocked, and the ranks inherit that mask.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def _note(self, *_: Any) -> None:
        self._signalled = True

    def is_made(self, look_at_file: bool) -> bool:
        """Whether this rank got a signal or sees the stop file. Ranks combine their answers, so only one need look."""
        return self._signalled or (look_at_file and self._run.stop_file.exists())
