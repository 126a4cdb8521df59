"""Recovers from an out-of-memory error on this rank alone, without a restart.

The remedies that need a restart, such as another backend, are left to the launcher.
"""

from collections.abc import Sequence

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.batching.batcher import MicroBatch
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.model.recompute.activation_checkpointing import checkpoint_layers
from shardrun.trainer.model.skeleton import layers_of
from shardrun.trainer.planning.memory.watch import is_out_of_memory
from shardrun.trainer.reporting.recorder import Recorder
from shardrun.trainer.run.fallback import remember_fallback, with_fallback
from shardrun.trainer.run.folder import RunFolder


class Recovery:
    """Holds this rank's current plan, and changes it to use less memory after an out-of-memory error."""

    def __init__(self, job: Job, plan: Plan, backend: Backend, recorder: Recorder) -> None:
        self._job, self._backend, self._recorder = job, backend, recorder
        self.plan = plan

    def _leaner(self, failed: MicroBatch) -> dict[str, object]:
        """Halves the tokens per micro-batch or, if `failed` is a single group, checkpoints every layer.

        Returns the changed `execution` key with its value, or nothing if neither remedy is left.
        """
        if len(failed.groups) > 1:
            return {"micro_batch_tokens": max(1, failed.computed_tokens // 2)}
        layers = len(layers_of(self._backend.model))
        if self.plan.checkpointed_layers < layers and checkpoint_layers(self._backend.model, layers):
            self.plan = self.plan.model_copy(update={"checkpointed_layers": layers})
            return {"gradient_checkpointing": True}
        return {}

    def recover(self, error: Exception, micro_batches: Sequence[MicroBatch], step: int) -> bool:
        """Whether this rank can try the step again. If so, its gradients are dropped and `plan` has changed."""
        if not is_out_of_memory(error) or self._backend.in_collective:
            return False
        self._backend.discard_gradients()
        values = self._leaner(max(micro_batches, key=lambda batch: batch.computed_tokens))
        if not values:
            return False
        remember_fallback(self._job, values)
        reasons = self.plan.reasons | with_fallback(self._job)[1]
        self.plan, run = self.plan.model_copy(update={**values, "reasons": reasons}), RunFolder.of(self._job)
        run.write_plan(self.plan)
        run.record("out_of_memory", step=step, rank=self._backend.ranks.rank, **values)
        ((key, value),) = values.items()
        self._recorder.say(f"Out of memory. Trying again with execution.{key}={str(value).lower()}.")
        return True
