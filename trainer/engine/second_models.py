"""Loads a teacher, or a reference that is not the model being trained."""

from collections.abc import Callable
from typing import Any

from shardrun.trainer.config.plan import Plan
from shardrun.trainer.config.second_model import can_be_sharded
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.engine.loading import load_objective
from shardrun.trainer.engine.reference_pass import ReferencePass
from shardrun.trainer.objectives.base import Objective
from shardrun.trainer.planning.memory.watch import release_memory
from shardrun.trainer.tasks.second_model import SecondModel


def load_frozen(
    second: SecondModel, plan: Plan, ranks: Ranks, between_layers: Callable[..., Any] | None = None
) -> Objective:
    """Loads a model that is only run, at the plan's precision. A collective.

    If the plan shards weights, it is sharded with FSDP2, under DeepSpeed too. Otherwise each rank has a copy.
    """
    sharded = plan.shards_weights and ranks.world_size > 1 and can_be_sharded(second.job.model)
    changes = {
        "backend": "fsdp" if sharded else "single",
        "offload": "none",
        "checkpointed_layers": 0,
        "selective_checkpointing": False,
        "activation_offload": False,
        "compile": False,
        "fused_kernels": [name for name in plan.fused_kernels if name != "lora"],
    }
    own = plan.model_copy(update=changes)
    return load_objective(second.job, second.spec, own, ranks, plan.longest_example, between_layers, False)[0]


def run_other_reference(
    reference: ReferencePass,
    second: SecondModel,
    plan: Plan,
    between_layers: Callable[..., Any] | None = None,
) -> None:
    """Loads a reference that is not the model being trained, runs its pass, and frees it. A collective."""
    reference.run(load_frozen(second, plan, reference.table.ranks, between_layers), plan.micro_batch_tokens)
    release_memory()
