"""The one place through which a run reports: its status, events, log, progress display and trackers."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from shardrun.trainer.config.job import Job
from shardrun.trainer.reporting.console import ProgressDisplay
from shardrun.trainer.reporting.trackers import Trackers
from shardrun.trainer.run.events import Event
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.progress import Activity, activity

log = logging.getLogger(__name__)

_SCORES_SHOWN = 8
_STAGE_TITLES = {
    "data": "Opening the data",
    "loading": "Loading the model",
    "reference": "Running the reference model",
    "trial": "Trying the largest micro-batch",
    "eval": "Evaluating",
    "test": "Scoring the test data",
    "export": "Exporting",
    "push": "Pushing to the Hub",
}


class Recorder:
    """Reports a run's progress. Every rank has one and logs through it, but only rank 0 writes anything else."""

    def __init__(self, job: Job, is_main: bool, stream: TextIO) -> None:
        self._job, self._run = job, RunFolder.of(job)
        self._display = ProgressDisplay(stream) if is_main else None
        self._trackers: Trackers | None = None
        self._total_steps = 0

    def say(self, text: str) -> None:
        """Log a message, and show it to the user."""
        log.info(text)
        if self._display:
            self._display.say(text)

    def event(self, kind: str, /, **values: Any) -> None:
        """Append an event to metrics.jsonl."""
        log.debug("%s %s", kind, values)
        if self._display:
            self._run.record(kind, **values)

    def status(self, **changes: Any) -> None:
        """Merge `changes` into status.json."""
        if self._display:
            self._run.update_status(**changes)

    def show(self, current: Activity | None) -> None:
        """Show what the rank is busy with. Pass it to `progress.watching`."""
        if self._display:
            self._display.activity(current)

    @contextmanager
    def stage(self, name: str, **values: Any) -> Iterator[None]:
        """Show a stage other than training, such as loading, in the status, and record its duration."""
        self.status(stage=name)
        started = time.perf_counter()
        with activity(_STAGE_TITLES.get(name, name.capitalize())):
            yield
        self.event("stage", name=name, **values, seconds=round(time.perf_counter() - started, 3))

    def start(self, step: int, total_steps: int, saved_events: Sequence[Event] = (), **facts: Any) -> None:
        """Record a start from `step`. This drops the events of later steps, and opens the trackers."""
        self._total_steps = total_steps
        if self._display:
            self._run.rewind(step, saved_events, self.say)
            self._trackers = Trackers(self._job, step, self.say)
        self.status(step=step, total_steps=total_steps, **facts)
        self.event("start", step=step, total_steps=total_steps, **facts)

    def step(self, record: dict[str, Any]) -> None:
        """Report one optimizer step's metrics to every output."""
        self.event("step", **record)
        self.status(stage="training", **{key: record[key] for key in ("step", "loss", "peak_memory")})
        if self._display and self._trackers:
            log.info(self._display.step(record, self._total_steps))
            self._trackers.log("train", record)
        else:
            log.info("step %d/%d  loss %.4f", record["step"], self._total_steps, record["loss"])

    def scores(self, title: str, scores: dict[str, float]) -> None:
        """Show the first few metrics on one line, without recording them."""
        shown = [f"{name} {value:.4g}" for name, value in scores.items() if name != "examples"]
        self.say(f"{title}: {'  '.join(shown[:_SCORES_SHOWN])}")

    def evaluation(self, step: int, scores: dict[str, float]) -> None:
        """Report an evaluation's metrics to every output but the status."""
        self.event("eval", step=step, **scores)
        self.scores(f"eval at step {step}", scores)
        if self._trackers:
            self._trackers.log("eval", {"step": step, **scores})

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()
        if self._display:
            self._display.close()
