"""A plan as text for people."""

import textwrap

from shardrun.trainer.config.plan import Memory, Plan
from shardrun.trainer.config.units import format_duration, format_size
from shardrun.trainer.fit.fitting import HEADROOM

_BAR_WIDTH = 50
_MARKS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "overhead": "+"}


def format_count(count: int) -> str:
    for unit, factor in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f}{unit}"
    return str(count)


def memory_bar(memory: Memory) -> str:
    """The closing bracket is the capacity, so what does not fit sticks out of it."""
    scale = _BAR_WIDTH / max(memory.capacity, memory.peak)
    cells, so_far = "", 0
    for part, mark in _MARKS.items():
        so_far += getattr(memory, part)
        cells = cells.ljust(round(so_far * scale), mark)
    cells, edge = cells.ljust(_BAR_WIDTH, "."), round(memory.capacity * scale)
    return f"[{cells[:edge]}]{cells[edge:]}"


def _value(plan: Plan, key: str) -> str:
    value = getattr(plan, key, "")
    if key == "gradient_checkpointing" and value:
        return f"{plan.checkpointed_layers}/{plan.layers}"
    return str(value).lower()


def _trained(plan: Plan) -> str:
    counts = plan.parameters
    return f"{format_count(counts.trainable)} of {format_count(counts.total)} parameters train"


def _duration(plan: Plan) -> str | None:
    if plan.total_steps and plan.rough_seconds:
        return f"{plan.total_steps:,} steps, roughly {format_duration(max(1, plan.rough_seconds))}"
    if plan.rough_step_seconds:
        return f"roughly {plan.rough_step_seconds:.3g} s a step"
    return f"{plan.total_steps:,} steps" if plan.total_steps else None


def refusal(plan: Plan) -> str:
    """Why the job does not fit, and what would."""
    memory = plan.memory
    need, have, where = memory.peak, memory.capacity, "each device"
    if memory.host * memory.capacity > memory.peak * memory.host_capacity:
        need, have, where = memory.host, memory.host_capacity, "each node's host"
    lines = [
        f"The job does not fit on {plan.hardware}: it needs {format_size(need)} on {where}, "
        f"and may use {format_size(have * (1 - HEADROOM))} of {format_size(have)}."
    ]
    if plan.advice:
        lines += ["Each of these fits:", *(f"  {line}" for line in plan.advice)]
    else:
        lines.append("Nothing in the catalogue fits it either. Choose a smaller model, or more devices.")
    return "\n".join(lines)


def brief_plan(plan: Plan) -> str:
    facts = [
        plan.backend + (f" on {plan.world_size} ranks" if plan.world_size > 1 else ""),
        f"offload {plan.offload}" if plan.offload != "none" else None,
        plan.precision,
        f"{plan.attention} attention",
        f"{plan.micro_batch_tokens:,} tokens a pass",
        f"{_value(plan, 'gradient_checkpointing')} layers checkpointed"
        if plan.gradient_checkpointing
        else None,
        "shared prefix" if plan.share_prefix else None,
    ]
    memory = f"about {format_size(plan.memory.peak)} of {format_size(plan.memory.capacity)}"
    lines = [
        f"plan: {', '.join(filter(None, facts))}",
        f"      {'; '.join(filter(None, (_trained(plan), memory, _duration(plan))))}",
    ]
    return "\n".join(lines + [f"warning: {warning}" for warning in plan.warnings])


def full_plan(plan: Plan, width: int = 110) -> str:
    memory = plan.memory
    parts = "  ".join(f"{mark} {part} {format_size(getattr(memory, part))}" for part, mark in _MARKS.items())
    lines = [
        f"{'Fits' if plan.fits else 'Does not fit'} on {plan.hardware}. {_trained(plan)}.",
        "",
        f"{memory_bar(memory)} {format_size(memory.peak)} of {format_size(memory.capacity)} on each device",
        parts,
        f"Host: {format_size(memory.host)} of {format_size(memory.host_capacity)} on each node.",
        "",
    ]
    for key, reason in plan.reasons.items():
        start = f"{key:<24}{_value(plan, key):<11}"
        lines += textwrap.wrap(
            reason, max(width, 70), initial_indent=start, subsequent_indent=" " * len(start)
        )
    if duration := _duration(plan):
        lines += ["", f"Time: {duration} (a rough figure from FLOPs, without evaluation)."]
    return "\n".join(lines + [f"warning: {warning}" for warning in plan.warnings])
