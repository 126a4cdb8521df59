"""From a task and a plan to a backend that holds the model, ready to step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from shardrun.trainer.backends import backend_class
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.memory_watch import release_memory
from shardrun.trainer.model.host import HostModel, load_on_host, mirror_on_meta, own_attention
from shardrun.trainer.model.kernels import speed_up
from shardrun.trainer.model.placement import DTYPES, Placement
from shardrun.trainer.model.recompute import checkpoint_layers
from shardrun.trainer.model.skeleton import layers_of
from shardrun.trainer.ranks import Ranks

if TYPE_CHECKING:
    from shardrun.trainer.backends.base import Backend
    from shardrun.trainer.tasks.base import Task


def _host_model(task: Task, plan: Plan, ranks: Ranks) -> HostModel:
    attention = own_attention(task, plan.attention)
    if not plan.shards_weights:
        return load_on_host(task, attention)
    host = load_on_host(task, attention) if ranks.is_first else None
    new_weights = ranks.from_first(host.new_weights if host else [])
    return host or mirror_on_meta(task, attention, new_weights)


def load_backend(
    task: Task,
    plan: Plan,
    ranks: Ranks,
    longest: int,
    between_layers: Callable[..., Any] | None = None,
    trains: bool = True,
) -> tuple[Backend, Plan]:
    """Also the plan as it will really run: the model has the last word on its kernels."""
    model = _host_model(task, plan, ranks).model
    if not trains and not task.job.lora:
        model.requires_grad_(False)  # It is then held in the compute type alone.
    task.pad_multiple = 8 if ranks.device.type == "cuda" else 1
    reasons = plan.reasons | speed_up(model, plan, ranks.device)
    checkpointed = checkpoint_layers(model, plan.checkpointed_layers)
    if checkpointed < plan.checkpointed_layers:
        reasons["gradient_checkpointing"] = "This model does not support it."
    changes = {"checkpointed_layers": checkpointed, "gradient_checkpointing": checkpointed > 0}
    plan = plan.model_copy(update={**changes, "reasons": reasons})
    backend = backend_class(plan.backend)(task.job, plan, ranks, model)
    placement = Placement(
        model, ranks, DTYPES[plan.precision], task.job.model.quantization, plan.shards_weights
    )
    backend.prepare(placement.blocks())
    release_memory()
    plan = task.adapt(backend, plan, longest)
    for layer in layers_of(model):
        if between_layers:
            layer.register_forward_pre_hook(torch.compiler.disable(between_layers))
        if plan.compile:
            layer.compile(dynamic=True)
    return backend, plan
