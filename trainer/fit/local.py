"""The device that this process has, and the plan for it."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from shardrun.trainer.config.plan import Layout, Plan
from shardrun.trainer.config.run_folder import RunFolder
from shardrun.trainer.data.examples import DataFacts
from shardrun.trainer.data.order import total_steps
from shardrun.trainer.fit.device import Device, weakest, with_speed
from shardrun.trainer.fit.fitting import fit_device
from shardrun.trainer.fit.host import local_cpu, local_host
from shardrun.trainer.fit.measuring import measure_model

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Task

_ROCM_WITHOUT_BF16 = ("gfx8", "gfx900", "gfx906", "gfx10")


def cuda_device(index: int, look_at_use: bool = True) -> Device:
    """Looking at the memory in use starts a CUDA context on the device."""
    card = torch.cuda.get_device_properties(index)
    rocm = torch.version.hip is not None
    free = torch.cuda.mem_get_info(index)[0] + torch.cuda.memory_reserved(index) if look_at_use else None
    return with_speed(
        Device(
            kind="cuda",
            name=card.name,
            memory=card.total_memory,
            free_memory=free,
            capability=None if rocm else (card.major, card.minor),
            rocm=rocm,
            mig="MIG" in card.name,
            native_bf16=rocm and not card.gcnArchName.startswith(_ROCM_WITHOUT_BF16),
        )
    )


def mps_device() -> Device:
    return Device(
        kind="mps",
        name="Apple GPU",
        memory=torch.mps.recommended_max_memory(),
        native_bf16=torch.backends.mps.is_macos_or_newer(14, 0),
    )


def local_device(index: int = 0, ranks_on_node: int = 1) -> Device:
    if torch.cuda.is_available():
        return cuda_device(index)
    if torch.backends.mps.is_available() and ranks_on_node == 1:
        return mps_device()
    return local_cpu(local_host()).shared_by(ranks_on_node)


def plan_for_rank(task: Task, layout: Layout, facts: DataFacts | None, fast_path: bool | None = None) -> Plan:
    """The plan for the layout that the ranks were really started in, on the devices they really got."""
    job, host = task.job, local_host()
    devices = [local_device(0, layout.processes_per_node)]
    if devices[0].kind == "cuda":
        count = min(layout.processes_per_node, torch.cuda.device_count())
        devices += [cuda_device(index, look_at_use=False) for index in range(1, count)]
    device = weakest(devices)
    shape, flash_attn = measure_model(task), find_spec("flash_attn") is not None
    plan = fit_device(job, shape, device, layout, facts, host, fast_path=fast_path, flash_attn=flash_attn)
    keys = set(Layout.model_fields)
    reasons = dict.fromkeys(Layout.model_fields, "As the ranks were started.")
    changes: dict[str, object] = {
        "total_steps": total_steps(job, facts.examples_per_epoch) if facts else None
    }
    earlier = RunFolder.of(job).read_plan()
    if earlier and earlier.model_dump(include=keys) == layout.model_dump(include=keys):
        reasons |= {key: reason for key, reason in earlier.reasons.items() if key in keys}
        changes |= earlier.model_dump(include={"rough_seconds", "rough_step_seconds"})
    return plan.model_copy(update={**changes, "reasons": reasons | plan.reasons})
