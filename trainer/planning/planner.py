"""Makes the memory plan for a job on one device and layout. It is a pure function, and never looks at the machine."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Layout, Links, Parameters, Plan
from shardrun.trainer.data.examples import DataFacts
from shardrun.trainer.planning import choices
from shardrun.trainer.planning.choices import Choice
from shardrun.trainer.planning.device import Device, Host
from shardrun.trainer.planning.lengths import Lengths, example_lengths, flops_per_token
from shardrun.trainer.planning.memory.second_model import teacher_flops
from shardrun.trainer.planning.memory.shape import ModelShape
from shardrun.trainer.planning.reasons import searched_choices
from shardrun.trainer.planning.search import Search, has_room
from shardrun.trainer.planning.settings import Setup
from shardrun.trainer.planning.step_time import StepTime, guess_links
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.units import format_size, limit_bytes


def _warnings(setup: Setup, lengths: Lengths) -> list[str]:
    job, shape, device, layout = setup.job, setup.shape, setup.device, setup.layout
    warnings, shares = list(shape.warnings), layout.world_size // setup.context_parallel
    if shares > job.train.global_batch_size:
        warnings.append(
            f"{layout.world_size} ranks share steps of {job.train.global_batch_size} examples, so some idle. "
            f"Use fewer devices, or train.global_batch_size={shares} or more."
        )
    if (longest := lengths.longest_sequence - lengths.longest_target) > (shape.max_positions or longest):
        warnings.append(
            f"Examples of {longest:,} tokens are beyond the {shape.max_positions:,} positions that this model was "
            f"made for, so it starts out poor on them. Set data.max_length={shape.max_positions} unless you mean "
            "to extend its context."
        )
    if device.used_by_others:
        warnings.append(
            f"{device.name} is in use: other processes hold {format_size(device.used_by_others)} of it. "
            "End them, or choose other GPUs with CUDA_VISIBLE_DEVICES."
        )
    if job.model.quantization != "none" and shape.unquantizable_experts:
        warnings.append(
            f"These experts ({shape.unquantizable_experts / 1e9:.1f}B parameters) stay unquantized."
        )
    if shape.trace_failure:
        warnings.append(
            f"The activations are a rough estimate: tracing the model failed ({shape.trace_failure})."
        )
    return warnings


def plan_device(
    job: Job,
    shape: ModelShape,
    device: Device,
    layout: Layout,
    facts: DataFacts | None,
    host: Host,
    *,
    fast_path: bool | None = None,
    chunked_loss: bool = True,
    flash_attn: bool = False,
    liger: bool = False,
    state_packages: Collection[str] = (),
    selective: bool = True,
    links: Links | None = None,
) -> Plan:
    """Returns the fastest settings that fit one rank's `device` or, with `fits` false, those that need least memory.

    `fast_path` and `chunked_loss` are False once a run's checks have ruled them out. `flash_attn` and `liger` say
    whether those packages work, and `state_packages` which of a hybrid's do. `selective` says whether `auto` may
    pick selective activation checkpointing. `links` are guessed from the device if they are not given.
    """
    if problem := choices.layout_problem(job, layout, device):
        raise UserError(problem)
    execution, lengths = job.execution, example_lengths(job, shape, facts)
    path = choices.choose_fast_path(job, shape, lengths.longest)
    path = path._replace(value=False) if fast_path is False else path
    packed = job.traits.causal and path.value
    chunked_loss = chunked_loss and job.traits.causal and not shape.adapted_head
    precision = choices.choose_precision(job, device)
    chosen: dict[str, Choice[Any]] = {
        "precision": precision,
        "tf32": choices.choose_tf32(job, device, precision.value),
        "attention": choices.choose_attention(job, shape, device, precision.value, packed, flash_attn),
        "fast_path": path,
        "share_prefix": choices.choose_share_prefix(job, shape, facts, packed),
        "data_workers": choices.choose_data_workers(job, host),
    }
    state_kernels = choices.choose_state_kernels(shape, device, packed, state_packages)
    chosen |= {"state_kernels": state_kernels} if shape.state_packages else {}
    # Only CUDA's SDPA has a fused kernel with dropout.
    fused = chosen["attention"].value != "eager" and (device.kind == "cuda" or not shape.attention_dropout)
    kernels = choices.choose_kernels(job, shape, device, chunked_loss, liger)
    chosen["kernels"] = Choice("fused" if kernels.value else "plain", *kernels[1:])
    setup = Setup(job, shape, device, layout, precision.value, fused, chunked_loss, kernels.value)
    setup = replace(setup, state_kernels=state_kernels.value, packed=packed, triton=liger)

    device_limit = limit_bytes(execution.memory_limit, device.memory)
    host_limit = limit_bytes(execution.host_memory_limit, host.memory)
    capacity = min(device_limit, device.memory - device.used_by_others)
    if device.kind == "cpu":
        capacity = min(capacity, host_limit // layout.processes_per_node)
    prefix = facts.longest_prefix if facts and chosen["share_prefix"].value else 0
    flops = flops_per_token(shape, lengths) + teacher_flops(job, shape, lengths.label_share)
    time = StepTime(lengths, prefix, flops, links or guess_links(device), host.cores)
    search = Search(setup, time, capacity, host_limit, chosen["attention"].value == "flash", selective)
    best = search.best()
    chosen |= searched_choices(search, best)
    best = search.with_room_to_generate(best)
    memory, weights = search.memory(best), shape.weights
    seconds = search.seconds(best) if has_room(memory) else None
    warnings = [choice.warning for choice in chosen.values() if choice.warning]
    return Plan(
        **layout.model_dump(include=set(Layout.model_fields)),
        **{key: choice.value for key, choice in chosen.items()},
        fits=has_room(memory),
        device=device.kind,
        fused_kernels=list(kernels.value),
        checkpointed_layers=best.checkpointed,
        layers=len(shape.layers),
        longest_example=lengths.longest,
        compile=execution.compile,
        memory_limit=device_limit if execution.memory_limit else None,
        host_memory_limit=host_limit if execution.host_memory_limit else None,
        deepspeed_config=execution.deepspeed_config,
        hang_timeout=execution.hang_timeout,
        adapted=shape.adapted,
        hardware=device.name,
        parameters=Parameters(total=weights.trainable + weights.frozen, trainable=weights.trainable),
        memory=memory,
        hidden_size=shape.hidden_size,
        flops_per_token=flops,
        rough_step_seconds=seconds,
        tokens_per_second=seconds and job.train.global_batch_size * lengths.mean / seconds,
        links=time.links,
        generation_tokens=best.generation_tokens or None,
        peak_flops=device.peak_flops(precision.value) if device.kind == "cuda" else None,
        reasons={key: choice.reason for key, choice in chosen.items()} | shape.notes,
        warnings=warnings + _warnings(best.setup, lengths),
    )
