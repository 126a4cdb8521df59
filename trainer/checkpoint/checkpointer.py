"""Saving and loading a run's checkpoints while it trains."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.batching.sampler import Sampler
from shardrun.trainer.checkpoint.draft import Draft
from shardrun.trainer.checkpoint.folder import Best, CheckpointState, checkpoint_path, read_state, write_state
from shardrun.trainer.checkpoint.host_copy import HostCopy
from shardrun.trainer.checkpoint.parts import own_parts, shards_of
from shardrun.trainer.checkpoint.retention import rotate
from shardrun.trainer.checkpoint.rounding import Rounding
from shardrun.trainer.checkpoint.run_identity import RunIdentity
from shardrun.trainer.checkpoint.tensors import SavedTensors
from shardrun.trainer.config.identity import job_fingerprint
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.examples import PreparedData
from shardrun.trainer.planning.memory.watch import is_out_of_memory
from shardrun.trainer.run.events import Event, read_log
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.progress import activity
from shardrun.trainer.util.units import parse_duration


class Reporter(Protocol):
    """Receives a save's messages and its event. Both methods may be called from the saving thread."""

    def say(self, text: str) -> None: ...

    def event(self, kind: str, /, **values: object) -> None: ...


@dataclass
class _Clock:
    """Times one save, and the part of it during which training was blocked."""

    started: float
    released: float | None = None
    """When training continued, with the save in the background."""
    awaited: float | None = None
    """When training began to wait for the background save to end."""

    def seconds(self) -> dict[str, float]:
        now = time.perf_counter()
        overlapped = (self.awaited or now) - self.released if self.released else 0
        whole = now - self.started
        return {"seconds": round(whole, 3), "blocked_seconds": round(whole - overlapped, 3)}


@dataclass(frozen=True)
class _InFlight:
    """A save that runs on the saving thread."""

    clock: _Clock
    written: Future[None]
    """Done once this rank's files are on the disk."""
    published: Future[None]
    """Done once the checkpoint has its name and the old ones are deleted."""


class Checkpointer:
    """Saves a backend's trained weights and optimizer state to the run's checkpoints, and loads them back.

    With `in_background`, a save copies this rank's shards to host memory and returns, and a thread writes them.
    At most one save is in flight. If it cannot be written, every rank raises `SaveError`, from any call but
    `is_due`. Creating a checkpointer, `save` and loading are collectives. Pass a checkpoint to `integrity.verify`
    before loading it. `unwatched` suspends hang detection.
    """

    def __init__(
        self, job: Job, backend: Backend, data: PreparedData, sampler: Sampler, identity: RunIdentity,
        reporter: Reporter, unwatched: Callable[[], AbstractContextManager[None]],
        in_background: bool,
    ) -> None:  # fmt: skip
        self._identity = identity
        self._job, self._backend, self._data, self._sampler = job, backend, data, sampler
        self._run, self._reporter, self._unwatched = RunFolder.of(job), reporter, unwatched
        self._copy = HostCopy(backend.ranks.device) if in_background else None
        self._ranks = backend.ranks.for_thread() if in_background else backend.ranks
        self._thread = ThreadPoolExecutor(1, "save")
        self._in_flight: _InFlight | None = None
        self._reserving: Future[None] | None = None
        self._saved_at = time.monotonic()
        self.saved_step: int | None = None
        """The step of the newest checkpoint, which may still be in flight."""

    @property
    def copy_bytes(self) -> int:
        """The host memory that this rank holds for background saves. It is 0 until the first one is near."""
        return self._copy.nbytes if self._copy else 0

    def is_due(self, step: int) -> bool:
        """Whether `checkpoint.every` calls for a save after this step. Clocks differ, so all-reduce the answer."""
        every = self._job.checkpoint.every
        if isinstance(every, str) and every != "epoch":
            return not self._in_flight and time.monotonic() - self._saved_at >= parse_duration(every)
        return step % (every if isinstance(every, int) else self._sampler.steps_per_epoch) == 0

    def _state(self, step: int, best: Best | None) -> CheckpointState:
        return CheckpointState(
            step=step,
            total_steps=self._sampler.total_steps,
            updates=self._backend.updates,
            loss_scale=self._backend.loss_scale,
            precision=self._backend.precision,
            best=best,
            job_fingerprint=job_fingerprint(self._job),
            label_names=list(self._data.label_names),
            job=self._job.to_dict(),
            best_hooks=dict(self._identity.best_hooks),
            **self._identity.as_fields(),
        )

    @activity("Saving")
    def save(self, step: int, best: Best | None, in_foreground: bool = False) -> None:
        """Saves this step, after any save in flight, and then deletes the checkpoints that are no longer kept.

        Saving a step again only updates its `best`. With `in_foreground` it is complete when this returns.
        """
        self.wait()
        folder, ranks = checkpoint_path(self._run, step), self._backend.ranks
        if self.saved_step == step:
            if ranks.is_main and (state := read_state(folder)).best != best:
                write_state(folder, state.model_copy(update={"best": best}))
            with self._unwatched():
                self._rotate(best)
            return
        clock = _Clock(time.perf_counter())
        draft = Draft(self._backend, folder)
        state = self._state(step, best)
        events = read_log(self._run.metrics_file).events if ranks.is_main else []
        copies = None if in_foreground else self._copied(draft)
        self.saved_step = step
        ranks.barrier()  # The slowest copy is what stalls training.
        if copies is None:
            draft.write()
            with self._unwatched():
                self._publish(draft, state, events, clock)
            return
        clock.released = time.perf_counter()
        written = self._thread.submit(draft.write, copies)

        def publish() -> None:
            written.result()
            self._publish(draft, state, events, clock)

        self._in_flight = _InFlight(clock, written, self._thread.submit(publish))

    def _copied(self, draft: Draft) -> list[dict[str, Tensor]] | None:
        try:
            if self._copy and self._reserving:
                self._reserving.result()
            return self._copy.take(draft.parts) if self._copy else None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        self._copy = None
        self._reporter.say(
            "warning: The host has no room for a checkpoint's copy, so training waits for saves."
        )
        return None

    def _publish(self, draft: Draft, state: CheckpointState, events: list[Event], clock: _Clock) -> None:
        draft.publish(self._ranks, state, events, self._reporter.say)
        self._rotate(state.best)
        self._saved_at = time.monotonic()
        self._reporter.event("save", step=state.step, **clock.seconds())

    def _rotate(self, best: Best | None) -> None:
        if self._ranks.is_main:
            rotate(self._run, self._job.checkpoint.keep, best, self._reporter.say)
        self._ranks.barrier()

    def after_step(self, step: int) -> None:
        """Raises the error of a save that has failed, and allocates the host copy shortly before the first save."""
        if self._in_flight and self._in_flight.published.done():
            self.wait()
        if self._copy and not self._reserving and self._is_near(step):
            self._reserving = self._thread.submit(self._copy.reserve, own_parts(shards_of(self._backend)))

    def _is_near(self, step: int) -> bool:
        every = self._job.checkpoint.every
        if isinstance(every, str) and every != "epoch":
            return time.monotonic() - self._saved_at >= 0.9 * parse_duration(every)
        return any(map(self.is_due, range(step + 1, min(step + 3, self._sampler.total_steps))))

    def wait(self) -> None:
        """Returns once no save is in flight."""
        save, self._in_flight = self._in_flight, None
        if save:
            save.clock.awaited = time.perf_counter()
            with activity("Saving"):
                save.written.result()  # Each file is a heartbeat, so a disk that hangs is blamed on its own rank.
                with self._unwatched():
                    save.published.result()

    def load_weights(self, step: int, rounding: Rounding | None = None) -> None:
        """Loads a step's weights into the model. With `rounding`, they get the values that an export would have."""
        folder = checkpoint_path(self._run, step)
        SavedTensors(folder, read_state(folder)).restore(self._backend, weights=True, rounding=rounding)

    @contextmanager
    def starting(self, resumed: CheckpointState | None) -> Iterator[None]:
        """Wraps the dummy steps at startup, which create the optimizer state, and then loads or clears that state."""
        backend, scale = self._backend, self._backend.loss_scale
        yield
        backend.reset_optimizer(resumed.updates if resumed else 0)
        backend.set_loss_scale(resumed.loss_scale if resumed and resumed.precision == "fp16" else scale)
        if resumed:
            SavedTensors(checkpoint_path(self._run, resumed.step), resumed).restore(backend, weights=False)
        self.saved_step, self._saved_at = resumed.step if resumed else None, time.monotonic()
