"""The entry point of planning, for the launcher and the ranks alike. Nothing here looks at the machine."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardrun.trainer.batching.sampler import total_steps
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Layout, Links, Plan
from shardrun.trainer.data.examples import DataFacts
from shardrun.trainer.planning.device import Device, Host, weakest
from shardrun.trainer.planning.memory.saving import with_saving
from shardrun.trainer.planning.memory.shape import ModelShape
from shardrun.trainer.planning.planner import plan_device


@dataclass(frozen=True)
class Workload:
    """What is to be planned: a job, the sizes of its model and, once the data has been read, of its data."""

    job: Job
    shape: ModelShape
    facts: DataFacts | None = None
    reasons: Mapping[str, str] = field(default_factory=dict)
    """Why an `execution` key is pinned, for the keys that the user did not pin."""

    def pinned(self, values: Mapping[str, Any]) -> "Workload":
        """The workload with these `execution` keys set."""
        return replace(
            self, job=self.job.updated({f"execution.{key}": value for key, value in values.items()})
        )


@dataclass(frozen=True)
class Node:
    """One of the identical machines that a job runs on."""

    devices: Sequence[Device]
    """Its GPUs, or its processor as one device."""
    host: Host
    flash_attn: bool = False
    """Whether the flash-attn package works there."""
    liger: bool = False
    """Whether liger-kernel is installed there."""
    state_packages: Collection[str] = ()
    """Which of the packages for a hybrid's recurrent layers work there."""
    links: Links | None = None

    def device_for(self, processes: int) -> Device:
        """The device that each of that many ranks on this node can count on."""
        return weakest(self.devices[:processes]).shared_by(processes)


def plan_layout(work: Workload, node: Node, layout: Layout, checked: Plan | None = None) -> Plan:
    """The fastest settings that fit this layout or, with `fits` false, those that need the least memory.

    `checked` is the plan as a run's startup checks left it. The new plan uses nothing that they turned off,
    and keeps what the loaded model was built with.
    """
    options: dict[str, Any] = {"flash_attn": node.flash_attn, "liger": node.liger, "links": node.links}
    options["state_packages"] = () if checked and not checked.state_kernels else node.state_packages
    if checked:
        options["chunked_loss"] = "chunked_loss" not in checked.failed_checks
        options |= {"fast_path": checked.fast_path, "selective": checked.selective_checkpointing}
        options["liger"] &= not set(checked.failed_checks) & {"rms_norm", "gated_activation", "cross_entropy"}
        attention = "auto" if checked.attention == "flash" or not checked.fast_path else checked.attention
        kernels = "plain" if checked.kernels == "plain" else "auto"
        built_in = checked.model_dump(
            include={"shard_group", "context_parallel", "tile_tokens", "activation_offload"}
        )
        work = work.pinned({"attention": attention, "kernels": kernels, **built_in})
    job, facts, device = work.job, work.facts, node.device_for(layout.processes_per_node)
    plan = plan_device(job, work.shape, device, layout, facts, node.host, **options)
    plan = with_saving(plan, job, work.shape)
    steps = total_steps(job, facts.examples_per_epoch) if facts else job.train.max_steps
    return plan.model_copy(update={"total_steps": steps, "reasons": plan.reasons | dict(work.reasons)})
