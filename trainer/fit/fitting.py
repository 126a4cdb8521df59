"""From a job, a device and a layout to a plan. Nothing here looks at the machine."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Layout, Memory, Parameters, Plan
from shardrun.trainer.config.units import format_size, limit_bytes
from shardrun.trainer.data.examples import DataFacts
from shardrun.trainer.fit import choices
from shardrun.trainer.fit.choices import PINNED, Choice
from shardrun.trainer.fit.device import Device, Host
from shardrun.trainer.fit.memory import Setup, model_state, predict_memory
from shardrun.trainer.fit.shape import Load, ModelShape

HEADROOM = 0.07
"""The share of each capacity that a plan leaves free, for the memory model's error."""
ASSUMED_LENGTH = 2048


@dataclass(frozen=True)
class Lengths:
    longest: int
    mean: float
    longest_target: int
    label_share: float
    shared_prefix: float


def example_lengths(job: Job, shape: ModelShape, facts: DataFacts | None) -> Lengths:
    """A curriculum ends at the longest example, and evaluation never cuts, so it changes nothing here."""
    if facts:
        return Lengths(
            facts.longest, facts.mean_length, facts.longest_target, facts.label_share, facts.shared_prefix
        )
    length = job.data.max_length
    if length == "auto":
        length = min(ASSUMED_LENGTH, shape.max_positions or ASSUMED_LENGTH)
    target = job.data.max_target_length if shape.encoder_decoder else 0
    return Lengths(length + target, length + target, target, target / (length + target) or 1.0, 0.0)


def has_room(memory: Memory) -> bool:
    usable = 1 - HEADROOM
    return memory.peak <= usable * memory.capacity and memory.host <= usable * memory.host_capacity


def flops_per_token(shape: ModelShape, lengths: Lengths) -> float:
    """Forward, the inputs' gradients, and the gradients of the weights that train. No recomputation."""
    in_layers = sum(layer.trainable + layer.frozen for layer in shape.layers)
    trained_share = sum(layer.trainable for layer in shape.layers) / max(in_layers, 1)
    products = (4 + 2 * trained_share) * shape.active_parameters
    attention = 6 * len(shape.layers) * shape.hidden_size * lengths.mean
    head = (4 + 2 * shape.head_trains) * shape.vocabulary * shape.hidden_size * lengths.label_share
    # A token of an encoder-decoder passes through only one of the two stacks.
    return (products + attention) / (1 + shape.encoder_decoder) + head


def _saturating_tokens(shape: ModelShape, device: Device) -> int:
    if device.kind == "cpu":
        return 512
    if device.kind == "mps":
        return 2048
    return 4096 if shape.hidden_size >= 4096 else 8192 if shape.hidden_size >= 2048 else 16384


def _token_budgets(setup: Setup, lengths: Lengths, prefix: int, rank_tokens: int) -> list[int]:
    """From the fastest down. Below the longest example a smaller budget saves no memory."""
    if setup.job.execution.micro_batch_tokens != "auto":
        return [setup.job.execution.micro_batch_tokens]
    budgets = [min(_saturating_tokens(setup.shape, setup.device) + prefix, rank_tokens)]
    while budgets[-1] > lengths.longest:
        budgets.append(max(budgets[-1] // 2, lengths.longest))
    return budgets


def _largest_load(job: Job, lengths: Lengths, budget: int, prefix: int, attention: str) -> Load:
    tokens = max(lengths.longest, budget)
    targets = round(tokens * lengths.longest_target / lengths.longest)
    own = max(tokens - prefix, 0)
    examples = min(job.train.global_batch_size, math.ceil(own / max(lengths.mean - lengths.shared_prefix, 1)))
    # The flash kernel takes a copy of the prefix for each example. Otherwise short examples share one.
    copies = examples * prefix if attention == "flash" else min(examples * prefix, prefix + 2 * own)
    length = lengths.longest - lengths.longest_target
    return Load(tokens - targets, length, targets, copies + own if prefix else 0)


def _fastest_that_fits(
    budgets: list[int], layer_counts: range, fits: Callable[[int, int], bool]
) -> tuple[int, int]:
    """Recomputing costs up to a third more time, which is more than a quarter of the budget does."""
    for budget in budgets[:3]:
        if fits(budget, layer_counts[0]):
            return budget, layer_counts[0]
    for budget in budgets[:3][-1:] + budgets[3:]:
        if fits(budget, layer_counts[-1]):
            return budget, layer_counts[bisect_left(layer_counts, True, key=lambda n: fits(budget, n))]
    return budgets[-1], layer_counts[-1]


def _layer_counts(job: Job, shape: ModelShape) -> range:
    pinned, layers = job.execution.gradient_checkpointing, len(shape.layers)
    if pinned is True and not shape.supports_checkpointing:
        raise UserError("This model cannot checkpoint its layers. Set execution.gradient_checkpointing=auto.")
    if pinned is False or not shape.supports_checkpointing:
        return range(1)
    return range(layers if pinned is True else 0, layers + 1)


def _checkpointing_reason(job: Job, shape: ModelShape, layers: int, longest: int, without: Memory) -> str:
    if job.execution.gradient_checkpointing != "auto":
        return PINNED
    if not shape.supports_checkpointing:
        return "The model cannot checkpoint its layers."
    at = f"at {longest:,} tokens" + (", where the curriculum ends" if job.train.length_curriculum else "")
    if not layers:
        return f"The activations fit {at}, so nothing is computed twice."
    return (
        f"{layers} of {len(shape.layers)} layers recompute: "
        f"with none, the peak would be {format_size(without.peak)} {at}."
    )


def _budget_reason(job: Job, budget: int, fastest: int, rank_tokens: int) -> str:
    if job.execution.micro_batch_tokens != "auto":
        return PINNED
    if budget < fastest:
        return f"Lowered from {fastest:,} to save memory."
    if budget == rank_tokens:
        return "A rank's whole share of a step runs in one pass."
    return "Enough to keep the device busy; more would only take memory."


def _model_warnings(job: Job, shape: ModelShape, device: Device, layout: Layout) -> list[str]:
    warnings = []
    if layout.world_size > job.train.global_batch_size:
        warnings.append(
            f"{layout.world_size} ranks share steps of {job.train.global_batch_size} examples, so some idle. "
            f"Use fewer devices, or train.global_batch_size={layout.world_size} or more."
        )
    if device.used_by_others:
        warnings.append(
            f"{device.name} is in use: other processes hold {format_size(device.used_by_others)} of it. "
            "End them, or choose other GPUs with CUDA_VISIBLE_DEVICES."
        )
    if job.model.quantization != "none" and shape.frozen_experts:
        warnings.append(
            f"bitsandbytes leaves the experts ({shape.frozen_experts / 1e9:.1f}B parameters) unquantized."
        )
    if shape.trace_failure:
        warnings.append(
            f"The activations are a rough estimate: tracing the model failed ({shape.trace_failure})."
        )
    return warnings


def fit_device(
    job: Job,
    shape: ModelShape,
    device: Device,
    layout: Layout,
    facts: DataFacts | None,
    host: Host,
    *,
    fast_path: bool | None = None,
    flash_attn: bool = False,
) -> Plan:
    """`device` is one rank's. `fast_path` is False once a causal model is known to need padded batches."""
    if problem := choices.layout_problem(job, layout, device):
        raise UserError(problem)
    execution, flat = job.execution, job.task == "causal-lm" and fast_path is not False
    precision = choices.choose_precision(job, device)
    chosen: dict[str, Choice[Any]] = {
        "precision": precision,
        "tf32": choices.choose_tf32(job, device, precision.value),
        "attention": choices.choose_attention(job, shape, device, precision.value, flat, flash_attn),
        "share_prefix": choices.choose_share_prefix(job, facts, flat),
        "data_workers": choices.choose_data_workers(job, device, host, layout),
    }
    # Only CUDA's SDPA has a fused kernel with dropout.
    fused = chosen["attention"].value != "eager" and (device.kind == "cuda" or not shape.attention_dropout)
    setup = Setup(job, shape, device, layout, precision.value, fused, flat)
    state, lengths = model_state(setup), example_lengths(job, shape, facts)

    device_limit = limit_bytes(execution.memory_limit, device.memory)
    host_limit = limit_bytes(execution.host_memory_limit, host.memory)
    capacity = min(device_limit, device.memory - device.used_by_others)
    if device.kind == "cpu":
        capacity = min(capacity, host_limit // layout.processes_per_node)
    rank_tokens = math.ceil(job.train.global_batch_size / layout.world_size) * lengths.longest

    prefix = facts.longest_prefix if facts and chosen["share_prefix"].value else 0

    def memory_at(budget: int, layers: int) -> Memory:
        load = _largest_load(job, lengths, min(budget, rank_tokens), prefix, chosen["attention"].value)
        return predict_memory(setup, state, load, layers, capacity, host_limit)

    budgets = _token_budgets(setup, lengths, prefix, rank_tokens)
    budget, layers = _fastest_that_fits(
        budgets, _layer_counts(job, shape), lambda budget, layers: has_room(memory_at(budget, layers))
    )
    chosen["micro_batch_tokens"] = Choice(budget, _budget_reason(job, budget, budgets[0], rank_tokens))
    reason = _checkpointing_reason(job, shape, layers, lengths.longest, memory_at(budget, 0))
    chosen["gradient_checkpointing"] = Choice(layers > 0, reason)
    memory, weights = memory_at(budget, layers), shape.weights
    warnings = [choice.warning for choice in chosen.values() if choice.warning]
    return Plan(
        **layout.model_dump(include=set(Layout.model_fields)),
        **{key: choice.value for key, choice in chosen.items()},
        fits=has_room(memory),
        checkpointed_layers=layers,
        layers=len(shape.layers),
        longest_example=lengths.longest,
        compile=execution.compile,
        memory_limit=device_limit if execution.memory_limit else None,
        host_memory_limit=host_limit if execution.host_memory_limit else None,
        deepspeed_config=execution.deepspeed_config,
        hang_timeout=execution.hang_timeout,
        fast_path=fast_path,
        hardware=device.name,
        parameters=Parameters(total=weights.trainable + weights.frozen, trainable=weights.trainable),
        memory=memory,
        hidden_size=shape.hidden_size,
        flops_per_token=flops_per_token(shape, lengths),
        peak_flops=device.peak_flops(precision.value) if device.kind == "cuda" else None,
        reasons={key: choice.reason for key, choice in chosen.items()},
        warnings=warnings + _model_warnings(job, shape, device, layout),
    )
