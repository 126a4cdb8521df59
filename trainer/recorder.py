"""Everything that a run tells the world: its status, metrics, log, display and trackers."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.run_folder import RunFolder
from shardrun.trainer.display import Display
from shardrun.trainer.trackers import Trackers

log = logging.getLogger(__name__)

_SCORES_SHOWN = 8


class Recorder:
    """Every rank has one and logs through it. Only the first rank's writes anything else."""

    def __init__(self, job: Job, is_first: bool, stream: TextIO) -> None:
        self._job, self._run = job, RunFolder.of(job)
        self._display = Display(stream) if is_first else None
        self._trackers: Trackers | None = None
        self._total_steps = 0

    def say(self, text: str) -> None:
        log.info(text)
        if self._display:
            self._display.say(text)

    def event(self, kind: str, /, **values: Any) -> None:
        log.debug("%s %s", kind, values)
        if self._display:
            self._run.record(kind, **values)

    def status(self, **changes: Any) -> None:
        if self._display:
            self._run.update_status(**changes)

    @contextmanager
    def stage(self, name: str, **values: Any) -> Iterator[None]:
        """Times a part of the run that is not a step."""
        self.status(stage=name)
        started = time.perf_counter()
        yield
        self.event("stage", name=name, **values, seconds=round(time.perf_counter() - started, 3))

    def start(self, step: int, total_steps: int, **facts: Any) -> None:
        self._total_steps = total_steps
        if self._display:
            self._run.rewind(step)
            self._trackers = Trackers(self._job, step, self.say)
        self.status(step=step, total_steps=total_steps, **facts)
        self.event("start", step=step, total_steps=total_steps, **facts)

    def step(self, record: dict[str, Any]) -> None:
        self.event("step", **record)
        self.status(stage="training", **{key: record[key] for key in ("step", "loss", "peak_memory")})
        if self._display and self._trackers:
            log.info(self._display.step(record, self._total_steps))
            self._trackers.log("train", record)
        else:
            log.info("step %d/%d  loss %.4f", record["step"], self._total_steps, record["loss"])

    def scores(self, title: str, scores: dict[str, float]) -> None:
        shown = [f"{name} {value:.4g}" for name, value in scores.items() if name != "examples"]
        self.say(f"{title}: {'  '.join(shown[:_SCORES_SHOWN])}")

    def evaluation(self, step: int, scores: dict[str, float]) -> None:
        self.event("eval", step=step, **scores)
        self.scores(f"eval at step {step}", scores)
        if self._trackers:
            self._trackers.log("eval", {"step": step, **scores})

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()
        if self._display:
            self._display.close()
