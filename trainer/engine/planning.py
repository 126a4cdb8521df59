"""Makes the plan again inside the ranks, for the layout that they were started in and the devices that they got."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Layout, Plan
from shardrun.trainer.data.examples import DataFacts
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.model.recompute.activation_checkpointing import checkpoint_layers
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.planning.local import local_node
from shardrun.trainer.planning.memory.measuring import measure_model
from shardrun.trainer.planning.workload import Workload, plan_layout
from shardrun.trainer.run.folder import RunFolder


def _with_launchers_notes(plan: Plan, earlier: Plan | None) -> Plan:
    """Copies the launcher's time estimates and its reasons for the layout and precision into the ranks' plan.

    The launcher made those choices. The ranks are only given their results.
    """
    keys, changes = set(Layout.model_fields), {}
    reasons = dict.fromkeys(Layout.model_fields, "As the ranks were started.")
    if earlier and earlier.model_dump(include=keys) == plan.model_dump(include=keys):
        reasons |= {key: reason for key, reason in earlier.reasons.items() if key in keys}
        changes = earlier.model_dump(include={"rough_seconds", "gpu_hours"})
    reasons |= plan.reasons
    if earlier and earlier.precision == plan.precision and "precision" in earlier.reasons:
        reasons["precision"] = earlier.reasons["precision"]
    return plan.model_copy(update={**changes, "reasons": reasons})


@dataclass(frozen=True)
class RankPlanner:
    """Plans on rank 0 and broadcasts the result, so that all ranks agree. Its methods are collectives."""

    job: Job
    """The job, with every setting pinned that the launch has decided."""
    spec: ModelSpec
    layout: Layout
    ranks: Ranks
    facts: DataFacts | None = None
    reasons: Mapping[str, str] = field(default_factory=dict)
    """Why an `execution` key is pinned, for the keys that the user did not pin."""
    second: ModelSpec | None = None
    """The teacher, or a reference that is another model."""

    @cached_property
    def _workload(self) -> Workload:
        shape = measure_model(self.spec, self.second)
        return Workload(self.spec.as_held(self.job), shape, self.facts, self.reasons)

    def plan(self, checked: Plan | None = None) -> Plan:
        """Returns the plan. `checked` is an earlier plan after its startup checks, as in `plan_layout`."""
        plans = []
        if self.ranks.is_main:
            earlier, node = RunFolder.of(self.job).read_plan(), local_node(self.layout.processes_per_node)
            # Only the launcher knows the hardware's profile.
            node = replace(
                node, links=earlier.links if earlier and earlier.device == node.devices[0].kind else None
            )
            plans.append(
                _with_launchers_notes(plan_layout(self._workload, node, self.layout, checked), earlier)
            )
        return self.ranks.broadcast(plans)[0]

    def after_failed_checks(self, checked: Plan, backend: Backend) -> Plan:
        """Replans the micro-batches, activation checkpointing and saves after a kernel or packing failed its check.

        Padded batches and unfused kernels take memory that the first plan did not count on.
        """
        plan = self.plan(checked)
        layers = checkpoint_layers(backend.model, max(plan.checkpointed_layers, checked.checkpointed_layers))
        changes = {
            "checkpointed_layers": layers,
            "gradient_checkpointing": layers > 0,
            "micro_batch_tokens": plan.micro_batch_tokens,
            "generation_tokens": plan.generation_tokens,
            "memory": plan.memory,
            "background_saves": plan.background_saves,
        }
        replanned = ("micro_batch_tokens", "gradient_checkpointing", "background_saves")
        reasons = {key: plan.reasons[key] for key in replanned}
        return checked.model_copy(update={**changes, "reasons": checked.reasons | reasons})
