"""The planner: from a job and a hardware profile to the fastest layout that fits. It looks at no machine."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.step_time import network_gb_per_s, step_seconds
from shardrun.trainer.config.errors import UserError, install_command
from shardrun.trainer.config.job import BackendName, Job, Offload
from shardrun.trainer.config.plan import Layout, Plan
from shardrun.trainer.config.units import format_size
from shardrun.trainer.data.examples import DataFacts
from shardrun.trainer.data.order import total_steps
from shardrun.trainer.fit.choices import PINNED, layout_problem
from shardrun.trainer.fit.device import Device, weakest
from shardrun.trainer.fit.fitting import example_lengths, fit_device
from shardrun.trainer.fit.shape import ModelShape

# By rising communication. A later one must be clearly faster to win, because the times are rough.
_LADDER: tuple[tuple[BackendName, Offload], ...] = (
    ("single", "none"),
    ("ddp", "none"),
    ("zero1", "none"),
    ("zero2", "none"),
    ("fsdp", "none"),
    ("zero3", "none"),
    ("zero2", "optimizer"),
    ("zero1", "optimizer"),
    ("zero3", "optimizer"),
    ("fsdp", "all"),
    ("zero3", "all"),
)
_CLEARLY_FASTER = 0.93
_WHAT_IT_DOES = {
    "single": "One device holds everything",
    "ddp": "Each device holds the whole model, and only gradients are exchanged, once a step",
    "zero1": "The optimizer's state is sharded",
    "zero2": "The optimizer's state and the gradients are sharded",
    "zero3": "Weights, gradients and the optimizer's state are sharded",
    "fsdp": "Weights, gradients and the optimizer's state are sharded",
}


@dataclass(frozen=True)
class Workload:
    job: Job
    shape: ModelShape
    facts: DataFacts | None = None


def _node_count(job: Job, hardware: Hardware) -> int:
    """One machine's profile also stands for several like it."""
    pinned = job.execution.nodes
    if pinned != "auto" and pinned > hardware.nodes > 1:
        raise UserError(f"execution.nodes={pinned}, but {hardware.name} has {hardware.nodes}. Lower it.")
    if pinned != "auto":
        return pinned
    return 1 if job.execution.backend == "single" else hardware.nodes


def _sizes(job: Job, hardware: Hardware) -> list[tuple[int, int]]:
    """Nodes and processes on each, all of them first. A job may fit one node alone: peers cost buffers."""
    nodes = _node_count(job, hardware)
    fewer = [1] if nodes > 1 and job.execution.nodes == "auto" else []
    return [(count, processes) for count in (nodes, *fewer) for processes in _process_counts(job, hardware)]


def _process_counts(job: Job, hardware: Hardware) -> list[int]:
    """All devices first. Fewer can fit where all do not: each rank takes host memory, and a card may be busy."""
    pinned, devices = job.execution.processes_per_node, len(hardware.devices)
    if pinned == "auto":
        return [1] if job.execution.backend == "single" else list(range(devices, 0, -1))
    if pinned > devices and hardware.kind != "cpu":
        raise UserError(
            f"execution.processes_per_node={pinned}, but a node of {hardware.name} has {devices} "
            f"GPU{'s' * (devices > 1)}. Lower it, or hide the GPUs (CUDA_VISIBLE_DEVICES=) for CPU ranks."
        )
    return [pinned]


def _layouts(job: Job, hardware: Hardware, device: Device, nodes: int, processes: int) -> list[Layout]:
    backend, offload = job.execution.backend, job.execution.offload
    if job.execution.deepspeed_config and backend != "auto" and not backend.startswith("zero"):
        raise UserError(
            f"execution.deepspeed_config needs a zero backend, not {backend}. Remove one of them."
        )

    def layout(backend: BackendName, offload: Offload) -> Layout:
        return Layout(backend=backend, offload=offload, nodes=nodes, processes_per_node=processes)

    def is_wanted(name: BackendName, place: Offload) -> bool:
        if offload != place and (offload != "auto" or (place != "none" and device.kind != "cuda")):
            return False
        if backend != "auto":
            return name == backend
        alone = nodes * processes == 1
        useful = place != "none" or (name == "single") == alone
        return useful and (hardware.has("deepspeed") or not name.startswith("zero"))

    wanted = [layout(name, place) for name, place in _LADDER if is_wanted(name, place)]
    able = [candidate for candidate in wanted if not layout_problem(job, candidate, device)]
    if not able:
        asked = layout("zero2" if backend == "auto" else backend, "none" if offload == "auto" else offload)
        missing = f"This offload needs DeepSpeed. Run: {install_command('deepspeed')}"
        raise UserError(layout_problem(job, (wanted or [asked])[0], device) or missing)
    return able


def _candidates(work: Workload, hardware: Hardware, nodes: int, processes: int) -> Iterator[Plan]:
    device = weakest(hardware.devices[:processes]).shared_by(processes)
    flash_attn = "flash-attn" in hardware.libraries and hardware.has("flash-attn")
    for layout in _layouts(work.job, hardware, device, nodes, processes):
        yield fit_device(
            work.job, work.shape, device, layout, work.facts, hardware.host, flash_attn=flash_attn
        )


def seconds_per_step(work: Workload, hardware: Hardware, plan: Plan) -> float:
    return step_seconds(
        work.job, work.shape, hardware, plan, example_lengths(work.job, work.shape, work.facts)
    )


def _fastest(work: Workload, hardware: Hardware, plans: list[Plan]) -> Plan | None:
    best, best_seconds = None, float("inf")
    for plan in plans:
        if plan.fits and (seconds := seconds_per_step(work, hardware, plan)) < _CLEARLY_FASTER * best_seconds:
            best, best_seconds = plan, seconds
    return best


def _excess(plan: Plan) -> float:
    return max(plan.memory.peak / plan.memory.capacity, plan.memory.host / plan.memory.host_capacity)


def _backend_reason(plan: Plan, plainest: Plan) -> str:
    what = _WHAT_IT_DOES[plan.backend]
    if not plan.fits:
        return f"{what}. No layout fits, and this one needs least."
    if (plan.backend, plan.offload) == (plainest.backend, plainest.offload):
        return f"{what}."
    if plainest.fits:
        return f"{what}: {plainest.backend} fits too, but is slower here."
    return f"{what}: {plainest.backend} would need {format_size(plainest.memory.peak)} on each device."


def _offload_reason(plan: Plan, tried: list[Plan]) -> str:
    if plan.offload != "none":
        return f"The devices alone are too small or slower; each host holds {format_size(plan.memory.host)}."
    offloading = [other for other in tried if other.offload != "none"]
    if plan.fits or not offloading:
        return "Everything stays on the device, which is fastest."
    memory = min(offloading, key=_excess).memory
    return (
        f"It would need {format_size(memory.peak)} on each device and {format_size(memory.host)} on the host."
    )


def _layout_reasons(job: Job, hardware: Hardware, plan: Plan, tried: list[Plan]) -> dict[str, str]:
    fewer = "The backend is one process." if job.execution.backend == "single" else "More do not fit."
    if hardware.kind == "cpu":
        processes = "One process uses all the cores."
    elif plan.processes_per_node == len(hardware.devices):
        processes = "One for each GPU."
    else:
        processes = fewer
    reasons = {
        "backend": _backend_reason(plan, tried[0]),
        "processes_per_node": processes,
        "nodes": "All that the hardware has." if plan.nodes == hardware.nodes else fewer,
        "offload": _offload_reason(plan, tried),
    }
    return {key: text if getattr(job.execution, key) == "auto" else PINNED for key, text in reasons.items()}


def pinned_memory_keys(job: Job) -> list[str]:
    keys = [*Layout.model_fields, "precision", "attention", "gradient_checkpointing", "micro_batch_tokens"]
    return [key for key in keys if getattr(job.execution, key) != "auto"]


def _warnings(work: Workload, hardware: Hardware, plan: Plan) -> Iterator[str]:
    job = work.job
    if not plan.fits and (pinned := pinned_memory_keys(job)):
        yield (
            "The job does not fit with the keys that it pins: execution." + ", execution.".join(pinned) + "."
        )
    # The plan names the device that limits it, and others may be busy as well.
    for index, device in enumerate(hardware.devices):
        if device.used_by_others and len(hardware.devices) > 1:
            yield f"Other processes hold {format_size(device.used_by_others)} of GPU {index}."
    if plan.fits and plan.nodes > 1 and hardware.kind == "cuda":
        alone = _fastest(work, hardware, list(_candidates(work, hardware, 1, plan.processes_per_node)))
        if alone and seconds_per_step(work, hardware, alone) < seconds_per_step(work, hardware, plan):
            yield (
                f"At {network_gb_per_s(hardware):g} GB/s between nodes, one node is likely faster than "
                f"{plan.nodes}: execution.nodes=1 fits too."
            )


def fits_on(work: Workload, hardware: Hardware) -> bool:
    """`make_plan(...).fits`, sooner, and False for a job that cannot run there at all."""
    try:
        sizes = _sizes(work.job, hardware)
        return any(plan.fits for size in sizes for plan in _candidates(work, hardware, *size))
    except UserError:
        return False


def make_plan(work: Workload, hardware: Hardware) -> Plan:
    """When nothing fits, the plan that comes nearest, with `fits` false."""
    job, sizes = work.job, _sizes(work.job, hardware)
    plans = list(_candidates(work, hardware, *sizes[0]))
    plan = _fastest(work, hardware, plans)
    for size in sizes[1:]:
        plan = plan or _fastest(work, hardware, list(_candidates(work, hardware, *size)))
    plan = plan or min(plans, key=lambda plan: (plan.offload != "none", _excess(plan)))
    steps = total_steps(job, work.facts.examples_per_epoch) if work.facts else job.train.max_steps
    seconds = seconds_per_step(work, hardware, plan) if plan.fits else None
    return plan.model_copy(
        update={
            "hardware": hardware.name,
            "total_steps": steps,
            "rough_step_seconds": seconds,
            "rough_seconds": steps * seconds if steps and seconds else None,
            "reasons": _layout_reasons(job, hardware, plan, plans) | plan.reasons,
            "warnings": [*plan.warnings, *_warnings(work, hardware, plan)],
        }
    )
