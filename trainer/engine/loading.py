"""Loads the model as the plan says, and builds the backend, forward pass and objective around it."""

from collections.abc import Callable
from typing import Any

import torch

from shardrun.trainer.backends import backend_class
from shardrun.trainer.backends.base import Backend
from shardrun.trainer.checkpoint.tensors import SavedTensors
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.model.dropout import disable_dropout
from shardrun.trainer.model.kernels.table import install_kernels
from shardrun.trainer.model.loading.host import HostModel, load_on_host, mirror_on_meta, own_attention
from shardrun.trainer.model.loading.placement import DTYPES, Placement
from shardrun.trainer.model.loading.weight_check import WeightCheck
from shardrun.trainer.model.recompute.activation_checkpointing import (
    checkpoint_layers,
    checkpoint_selectively,
)
from shardrun.trainer.model.recompute.activation_offload import ActivationOffload
from shardrun.trainer.model.recompute.tiling import tile_layers
from shardrun.trainer.model.skeleton import layers_of, prepare_for_text
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.objectives import objective_class
from shardrun.trainer.objectives.base import Objective
from shardrun.trainer.planning.memory.watch import release_memory
from shardrun.trainer.tasks import load_task
from shardrun.trainer.util.errors import BackendError


def _host_model(spec: ModelSpec, plan: Plan, ranks: Ranks) -> HostModel:
    attention = own_attention(spec, plan.attention)
    dtype, has_weights = DTYPES[plan.precision], ranks.is_main or not plan.shards_weights
    host = load_on_host(spec, attention, dtype, lazily=True) if has_weights else None
    if host and not plan.shards_weights:
        return host
    new_weights = ranks.broadcast(host.new_weights if host else [])
    return host or mirror_on_meta(spec, attention, new_weights)


def _place(backend: Backend, spec: ModelSpec, saved: SavedTensors | None) -> None:
    """Moves the model to the device and hands it to the backend. Sharded weights are gathered once, as a check."""
    plan = backend.plan
    placement = Placement(backend.model, spec, backend.ranks, backend.dtype, plan.shards_weights, bool(saved))
    blocks, check = placement.blocks(backend.packed_dtype), WeightCheck(backend.model, backend.dtype)
    backend.prepare(check.recording(blocks) if plan.shards_weights else blocks)
    if changed := backend.ranks.first_found(check.first_changed(backend.gathered)):
        raise BackendError(
            f"The {plan.backend} backend damaged {changed}: its gathered shards differ from what was loaded."
        )
    if saved:
        saved.restore(backend, weights=True)


def save_activation_memory(model: Any, plan: Plan, device: torch.device) -> Plan:
    """Turns on the plan's recomputation, tiling and offload. Returns the plan with the layers that are checkpointed."""
    reasons = dict(plan.reasons)
    if plan.selective_checkpointing:
        checkpoint_selectively(model)
    if plan.tile_tokens:
        tile_layers(model, plan.tile_tokens)
    if plan.activation_offload:
        ActivationOffload(model, device)
    checkpointed = checkpoint_layers(model, plan.checkpointed_layers)
    if checkpointed < plan.checkpointed_layers:
        reasons["gradient_checkpointing"] = "This model does not support it."
    changes = {"checkpointed_layers": checkpointed, "gradient_checkpointing": checkpointed > 0}
    return plan.model_copy(update={**changes, "reasons": reasons})


def load_objective(
    job: Job,
    spec: ModelSpec,
    plan: Plan,
    ranks: Ranks,
    longest: int,
    between_layers: Callable[..., Any] | None = None,
    trains: bool = True,
    saved: SavedTensors | None = None,
) -> tuple[Objective, Plan]:
    """Loads the model into the plan's backend, and returns the job's objective on it. A collective.

    It also returns the plan as it will really run, without the kernels that failed their checks. `longest` is
    the length of the longest example, and `between_layers` is called before each layer's forward pass.
    The trained weights come from the checkpoint `saved`, if there is one, and their pretrained values are not read.
    """
    job, model = spec.as_held(job), _host_model(spec, plan, ranks).model
    prepare_for_text(model, spec)
    if not trains and not job.lora:
        model.requires_grad_(False)  # It is then held in the compute dtype alone.
    if not job.objective.traits.dropout:
        disable_dropout(model)
    plan = install_kernels(model, job, plan, ranks)
    plan = save_activation_memory(model, plan, ranks.device)
    backend = backend_class(plan.backend)(job, plan, ranks, model)
    _place(backend, spec, saved)
    release_memory()
    forward, plan = load_task(job).forward.for_model(spec, backend, plan, longest, trains)
    for layer in layers_of(model):
        if between_layers:
            layer.register_forward_pre_hook(torch.compiler.disable(between_layers))
        if plan.compile:
            layer.compile(dynamic=True)
    return objective_class(job)(job, forward, backend), plan
