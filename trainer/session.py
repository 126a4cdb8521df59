"""One start of a run on one rank: what the loop works with, and how it is set up, saved and scored."""

from __future__ import annotations

import gc
import os
import time
from pathlib import Path

from shardrun.trainer.checkpoint import folder as checkpoints
from shardrun.trainer.checkpoint.tensors import restore, save_checkpoint
from shardrun.trainer.config.fallback import remember_fallback, with_fallback
from shardrun.trainer.config.identity import job_fingerprint
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.launch_environment import job_as_launched
from shardrun.trainer.config.plan import Layout, Plan
from shardrun.trainer.config.run_folder import RunFolder, write_json
from shardrun.trainer.config.units import parse_duration
from shardrun.trainer.data.examples import Split
from shardrun.trainer.data.facts import data_facts
from shardrun.trainer.data.feed import Feed
from shardrun.trainer.data.order import Order
from shardrun.trainer.data.prepare import prepare_data
from shardrun.trainer.device_settings import use_cores, use_device
from shardrun.trainer.evaluation.runner import Runner
from shardrun.trainer.evaluation.scores import score_split
from shardrun.trainer.fit.local import plan_for_rank
from shardrun.trainer.loading import load_backend
from shardrun.trainer.memory_watch import MemoryWatch
from shardrun.trainer.model.files import fetch_weights
from shardrun.trainer.model.recompute import checkpoint_layers
from shardrun.trainer.model.skeleton import layers_of
from shardrun.trainer.ranks import Ranks
from shardrun.trainer.recorder import Recorder
from shardrun.trainer.step import trial, weightless_step
from shardrun.trainer.stopping import StopRequest
from shardrun.trainer.tasks import load_task
from shardrun.trainer.watchdog import Watchdog


class Session:
    def __init__(
        self, job: Job, ranks: Ranks, recorder: Recorder, stop: StopRequest, watchdog: Watchdog
    ) -> None:
        self.job, self.ranks, self.recorder, self.stop, self.watchdog = job, ranks, recorder, stop, watchdog
        self.run = RunFolder.of(job)
        self.step = 0
        """The last one done."""
        self.best: checkpoints.Best | None = None
        use_cores(ranks)
        leaner, reasons = with_fallback(job)
        launched, layout = job_as_launched(leaner, os.environ, ranks.world_size)
        with recorder.stage("data"), watchdog.paused():
            self.task = load_task(launched)
            self.data = prepare_data(job, self.task.encoding())
            self.task.configure(self.data.label_names)
            fetch_weights(self.task.files)
            self.order = Order(job, self.data.train)
            self._facts = data_facts(job, self.data)
            self.plan = self._plan(layout, reasons)
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        latest = ranks.from_first(checkpoints.latest_checkpoint(self.run))
        state = self._resumed_state(latest) if latest else None
        recorder.start(
            self.step, self.order.total_steps, backend=layout.backend, world_size=layout.world_size
        )
        with recorder.stage("loading"):
            self._load()
        with recorder.stage("trial"):
            if latest and state:
                restore(self.backend, latest, state, weights=True)
            self._trial(state)
            if latest and state:
                restore(self.backend, latest, state, weights=False)
        self.evaluated = ranks.from_first(self.run.evaluations())
        self._saved_step = self.step if state else None
        self._saved_at = time.monotonic()

    def _fitted(self, layout: Layout, fast_path: bool | None = None) -> Plan:
        """By the first rank, for all."""
        plans = [plan_for_rank(self.task, layout, self._facts, fast_path)] if self.ranks.is_first else []
        return self.ranks.from_first(plans)[0]

    def _plan(self, layout: Layout, reasons: dict[str, str]) -> Plan:
        earlier, plan = self.run.read_plan(), self._fitted(layout)
        # The launcher chose the precision, and knows why; here it arrives as a given.
        if earlier and earlier.precision == plan.precision and "precision" in earlier.reasons:
            reasons = {"precision": earlier.reasons["precision"]} | reasons
        return plan.model_copy(update={"reasons": plan.reasons | reasons})

    def _fit_padded(self) -> None:
        """Padded batches have full logits, which the plan did not count on."""
        plan = self._fitted(Layout.model_validate(self.plan.model_dump()), fast_path=False)
        layers = checkpoint_layers(
            self.backend.model, max(plan.checkpointed_layers, self.plan.checkpointed_layers)
        )
        keys = ("micro_batch_tokens", "gradient_checkpointing")
        changes = {"checkpointed_layers": layers, "gradient_checkpointing": layers > 0, "memory": plan.memory}
        reasons = self.plan.reasons | {key: plan.reasons[key] for key in keys}
        self.plan = self.plan.model_copy(
            update={**changes, "micro_batch_tokens": plan.micro_batch_tokens, "reasons": reasons}
        )

    def _resumed_state(self, latest: Path) -> checkpoints.State:
        state, total = checkpoints.read_state(latest), self.order.total_steps
        checkpoints.check_same_data(latest, state, self.data.fingerprint, total)
        self.step, self.best = state.step, state.best
        self.recorder.say(f"Resuming from step {state.step}.")
        if state.total_steps != total:
            self.recorder.say(
                f"The run now has {total} steps, not {state.total_steps}: the schedule is redrawn."
            )
        return state

    def _load(self) -> None:
        use_device(self.ranks, self.plan)
        self.memory = MemoryWatch(self.ranks.device, self.plan)
        self._write_plan()
        longest = self._facts.longest
        self.backend, self.plan = load_backend(
            self.task, self.plan, self.ranks, longest, self._between_layers
        )
        self.feed = Feed(self.task, self.backend, self.data.train, self.order, self.plan.data_workers > 0)
        if self.plan.fast_path is False and self.job.task == "causal-lm":
            self.recorder.say(self.plan.reasons["fast_path"])
            self._fit_padded()
        self._write_plan()

    def _trial(self, state: checkpoints.State | None) -> None:
        scale = state.loss_scale if state and state.precision == "fp16" else self.backend.loss_scale
        trial(self)
        self.backend.reset_optimizer(state.updates if state else 0)
        self.backend.set_loss_scale(scale)

    def _between_layers(self, *_: object) -> None:
        self.ranks.beat()
        self.memory.check()

    def _write_plan(self) -> None:
        if self.ranks.is_first:
            self.run.write_plan(self.plan)

    def use_less_memory(self, failed_tokens: int, divisible: bool) -> bool:
        """Takes the next leaner plan that needs no restart, on this rank alone. False if there is none."""
        layers = len(layers_of(self.backend.model))
        if divisible:
            values: dict[str, object] = {"micro_batch_tokens": max(1, failed_tokens // 2)}
        elif self.plan.checkpointed_layers < layers and checkpoint_layers(self.backend.model, layers):
            values = {"gradient_checkpointing": True}
            self.plan = self.plan.model_copy(update={"checkpointed_layers": layers})
        else:
            return False
        remember_fallback(self.job, values)
        self.plan = self.plan.model_copy(
            update={**values, "reasons": self.plan.reasons | with_fallback(self.job)[1]}
        )
        self.run.write_plan(self.plan)
        self.run.record("out_of_memory", step=self.step + 1, rank=self.ranks.rank, **values)
        ((key, value),) = values.items()
        self.recorder.say(f"Out of memory. Trying again with execution.{key}={str(value).lower()}.")
        return True

    def asked_to_stop(self) -> bool:
        return self.stop.is_made(look_at_file=self.ranks.is_first)

    def save_time_has_come(self) -> bool:
        """By this rank's clock, or by the count of the step that is ending."""
        every = self.job.checkpoint.every
        if isinstance(every, str) and every != "epoch":
            return time.monotonic() - self._saved_at >= parse_duration(every)
        return (self.step + 1) % (every if isinstance(every, int) else self.order.steps_per_epoch) == 0

    def save(self) -> None:
        """Saving a step again only brings its record of the best step up to date."""
        folder = checkpoints.checkpoint_path(self.run, self.step)
        if self._saved_step != self.step:
            state = checkpoints.State(
                step=self.step,
                total_steps=self.order.total_steps,
                updates=self.backend.updates,
                loss_scale=self.backend.loss_scale,
                precision=self.plan.precision,
                best=self.best,
                job_fingerprint=job_fingerprint(self.job),
                data_fingerprint=self.data.fingerprint,
                label_names=list(self.data.label_names),
                job=self.job.to_dict(),
                tensors={},
            )
            self.recorder.status(stage="saving")
            started = time.perf_counter()
            save_checkpoint(self.backend, folder, state)
            self.recorder.event("save", step=self.step, seconds=round(time.perf_counter() - started, 3))
            self._saved_step, self._saved_at = self.step, time.monotonic()
        elif self.ranks.is_first and (state := checkpoints.read_state(folder)).best != self.best:
            write_json(
                folder / checkpoints.STATE_FILE, state.model_copy(update={"best": self.best}).model_dump()
            )
        if self.ranks.is_first:
            checkpoints.rotate(self.run, self.job.checkpoint.keep, self.best)

    def go_back_to(self, step: int) -> None:
        """Puts that checkpoint's weights into the model, to be scored. Training cannot go on afterwards."""
        folder = checkpoints.checkpoint_path(self.run, step)
        restore(self.backend, folder, checkpoints.read_state(folder), weights=True)
        weightless_step(self)

    def score(self, name: str, split: Split) -> dict[str, float]:
        budget, warn = self.plan.micro_batch_tokens, self.recorder.say
        runner = Runner(self.task, self.backend, budget, warn, self.asked_to_stop, self.watchdog.paused)
        with self.recorder.stage(name, step=self.step):
            return score_split(runner, split, self.run.path / f"{name}_predictions.jsonl")
