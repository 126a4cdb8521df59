"""Running a sweep's rounds on this machine, or in its Slurm allocation.

Runs are checked and planned in the main thread, one at a time. Each is then supervised by a thread of its own.
"""

import signal
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from fractions import Fraction

from shardrun.launcher.planning.display import brief_plan
from shardrun.launcher.runs.site import Site
from shardrun.launcher.runs.status import current_status
from shardrun.launcher.runs.supervising import stop_signals
from shardrun.launcher.runs.training import launch, prepared_start
from shardrun.launcher.sweeps.folder import SweepFolder
from shardrun.launcher.sweeps.gpus import GpuPool
from shardrun.launcher.sweeps.grid import MOST_RUNS, Grid, run_name
from shardrun.launcher.sweeps.rounds import END, Round, next_round, read_standing, step_at, why_short
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.run.failure import Failure, report_failure
from shardrun.trainer.run.ownership import Notify
from shardrun.trainer.run.progress import activity, report
from shardrun.trainer.run.stopping import stop_arguments
from shardrun.trainer.util.errors import Exit, UserError

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class _Running:
    """A run whose ranks have been started. Closing `held` frees its folder and its GPUs."""

    index: int
    held: ExitStack


@dataclass
class LocalSweep:
    """Runs a sweep's rounds. This process must hold the sweep's lock."""

    sweep: SweepFolder
    grid: Grid
    pool: GpuPool
    gpus_needed: Mapping[int, int | None]
    notify: Notify
    _running: dict[Future[Exit], _Running] = field(default_factory=dict)
    _has_shown_plan: bool = False

    def run(self) -> None:
        """Return when the sweep is over, or has been asked to stop and its runs have saved."""
        with stop_signals(self.sweep.stop_file) as signals, ThreadPoolExecutor(MOST_RUNS) as threads:
            try:
                while not self._is_stopping and (current := next_round(self.sweep)).pending:
                    with activity(str(current)):
                        self._run_round(current, threads, signals)
            finally:
                while self._running:  # After an error in this thread, which must not leave ranks behind.
                    self._pass_on_stop(quits=False)
                    time.sleep(_POLL_SECONDS)
                    for future in [future for future in self._running if future.done()]:
                        self._running.pop(future).held.close()

    @property
    def _is_stopping(self) -> bool:
        return self.sweep.stop_file.exists()

    def _run_round(self, current: Round, threads: ThreadPoolExecutor, signals: list[int]) -> None:
        waiting = deque(current.pending)
        while self._running or (waiting and not self._is_stopping):
            if self._is_stopping:
                self._pass_on_stop(quits=signals.count(signal.SIGINT) > 1)
            elif waiting and (place := self.pool.take(self.gpus_needed.get(waiting[0]), len(waiting))):
                self._start(waiting.popleft(), current.share, place, threads)
                continue
            done, total = len(current.entrants) - len(waiting) - len(self._running), len(current.entrants)
            report("; ".join([f"{done} of {total} done", *map(self._progress, self._running.values())]))
            for future in wait(self._running, _POLL_SECONDS, FIRST_COMPLETED).done:
                self._collect(future, current.share)

    def _progress(self, running: _Running) -> str:
        status = self.sweep.run(running.index).read_status()
        return f"{run_name(running.index)} at step {status.get('step')}/{status.get('total_steps')}"

    def _pass_on_stop(self, quits: bool) -> None:
        for run in (self.sweep.run(running.index) for running in self._running.values()):
            with suppress(OSError):
                run.stop_file.touch()
            if quits:
                report_failure(run, Failure(kind="error", message="Quit without saving."))

    def _show_plan(self, plan: Plan) -> None:
        if self._has_shown_plan:
            for warning in plan.warnings:
                self.notify(f"warning: {warning}")
        else:
            self.notify(brief_plan(plan))
        self._has_shown_plan = True

    def _start(self, index: int, share: Fraction, place: Site, threads: ThreadPoolExecutor) -> None:
        with ExitStack() as held:
            held.callback(self.pool.give_back, place)
            try:
                start = held.enter_context(
                    prepared_start(self.grid.jobs[index], place, self._show_plan, notify=self.notify)
                )
            except UserError as error:
                return self._give_up(index, str(error))
            step = step_at(share, start.plan.total_steps or 0) if share < END else None
            future = threads.submit(launch, start, stop_arguments(step, with_score=True), quiet=True)
            self._running[future] = _Running(index, held.pop_all())
        return None

    def _collect(self, future: Future[Exit], share: Fraction) -> None:
        running = self._running.pop(future)
        running.held.close()
        index, run, metric = running.index, self.sweep.run(running.index), self.sweep.read().metric
        try:
            future.result()
        except UserError as error:
            return self._give_up(index, str(error))
        standing, status = read_standing(run, index, metric), current_status(run)
        if standing.has_reached(share):
            score = "not finite" if standing.score is None else f"{standing.score:.4g}"
            self.notify(f"{self.grid.title(index)}: {metric} {score} at step {status['step']}")
        elif not self._is_stopping:
            self._give_up(index, why_short(status))
        return None

    def _give_up(self, index: int, reason: str) -> None:
        self.sweep.give_up(index, reason)
        self.notify(f"warning: The sweep goes on without {self.grid.title(index)}. {reason}")
