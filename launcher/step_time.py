"""A step's rough time, from FLOPs and from the bytes that cross each link."""

import math

from shardrun.launcher.hardware.profile import Hardware
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.fit.device import card_of
from shardrun.trainer.fit.fitting import Lengths
from shardrun.trainer.fit.memory import Setup
from shardrun.trainer.fit.shape import ModelShape

_PCIE_GB_PER_S = 12.0
_CPU_RANKS_GB_PER_S = 2.0
# Nodes with NVLink usually have InfiniBand too, and the others 25 Gb Ethernet.
_NETWORK_GB_PER_S = {True: 50.0, False: 3.0}
_SHARE_OF_PEAK = {"cuda": 0.4, "mps": 0.4, "cpu": 0.6}
_UNKNOWN_GPU_FLOPS = {"cuda": 1e14, "mps": 8e12, "cpu": 1e11}
_HOST_ADAM_WEIGHTS_PER_CORE_SECOND = 1e8
_DEQUANTIZING = {"none": 1.0, "4bit": 1.3, "8bit": 1.8}


def network_gb_per_s(hardware: Hardware) -> float:
    return hardware.network_gb_per_s or _NETWORK_GB_PER_S[hardware.nvlink]


def _slowest_link_bytes_per_s(hardware: Hardware, plan: Plan) -> float:
    card = card_of(hardware.devices[0])
    speeds = [network_gb_per_s(hardware)] if plan.nodes > 1 else []
    if hardware.kind == "cpu":
        speeds.append(_CPU_RANKS_GB_PER_S)
    elif hardware.nvlink:
        speeds.append(0.7 * ((card and card.nvlink_gb_per_s) or 50.0))
    else:
        speeds.append(_PCIE_GB_PER_S)
    return min(speeds) * 1e9


def step_seconds(job: Job, shape: ModelShape, hardware: Hardware, plan: Plan, lengths: Lengths) -> float:
    device, ranks = hardware.devices[0], plan.world_size
    examples = max(1.0, job.train.global_batch_size / ranks)
    tokens = examples * (lengths.mean - lengths.shared_prefix * plan.share_prefix)
    passes = math.ceil(tokens / max(plan.micro_batch_tokens, lengths.mean))
    flops = (device.peak_flops(plan.precision) or _UNKNOWN_GPU_FLOPS[device.kind]) * _SHARE_OF_PEAK[
        device.kind
    ]
    if device.kind == "cpu":
        flops /= plan.processes_per_node
    recomputed = 2 * shape.active_parameters * plan.checkpointed_layers / max(plan.layers, 1)
    compute = tokens * (plan.flops_per_token + recomputed) * _DEQUANTIZING[job.model.quantization] / flops

    setup = Setup(job, shape, device, plan, plan.precision, True, True)
    trained, model = shape.weights.trainable, setup.gathered_bytes(shape.weights)
    gradients, updated = 4 * trained, setup.element_bytes * trained
    sent = {
        "single": 0,
        "ddp": 2 * gradients,
        "zero1": 2 * gradients + updated,
        "zero2": passes * 2 * gradients + updated,
        "zero3": passes * (2 * model + gradients),
        "fsdp": passes * (2 * model + gradients),
    }[plan.backend]
    waiting = sent * (ranks - 1) / ranks / _slowest_link_bytes_per_s(hardware, plan)
    seconds = max(compute, waiting) + 0.3 * min(compute, waiting)
    if plan.offload != "none":
        moved = passes * (gradients + 2 * model * (plan.offload == "all")) + updated
        seconds += moved / ranks / (_PCIE_GB_PER_S * 1e9)
        seconds += trained / plan.nodes / (hardware.host.cores * _HOST_ADAM_WEIGHTS_PER_CORE_SECOND)
    return seconds
