"""The next plan to try when the ranks have run out of memory."""

from collections.abc import Iterator
from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan

# From the most memory on a device to the least.
_LAYOUTS = [
    ("single", "none"), ("ddp", "none"), ("zero1", "none"), ("zero2", "none"), ("fsdp", "none"), ("zero3", "none"),
    ("zero1", "optimizer"), ("zero2", "optimizer"), ("zero3", "optimizer"), ("fsdp", "all"), ("zero3", "all"),
]  # fmt: skip


def leaner_choices(job: Job, plan: Plan, longest: int) -> Iterator[dict[str, Any]]:
    """`execution` values, the cheapest remedy first. The layout changes only where the job leaves it open."""
    if plan.micro_batch_tokens > longest:
        yield {"micro_batch_tokens": max(longest, plan.micro_batch_tokens // 2)}
    if plan.checkpointed_layers < plan.layers:
        yield {"gradient_checkpointing": True}
    execution = job.execution
    for backend, offload in _LAYOUTS[_LAYOUTS.index((plan.backend, plan.offload)) + 1 :]:
        allowed = execution.backend in ("auto", backend) and execution.offload in ("auto", offload)
        if allowed and not execution.deepspeed_config and (plan.world_size > 1 or offload != "none"):
            yield {"backend": backend, "offload": offload}
