"""A rank's check, before it joins the others, that it has the kind of device that the run was planned for."""

import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardrun.trainer.config.plan import DeviceKind
from shardrun.trainer.distributed.cuda_support import availability_problem, card_problem, gpus_are_offered
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import first_line

_NAMES = {"cpu": "the CPU", "cuda": "a GPU", "mps": "Apple's GPU"}
_PLAN_AGAIN = "`shardrun train` plans for the devices at hand; by hand, delete the run's plan.json."


class FoundDevice(NamedTuple):
    """The kind of device that one rank found on its host and, if it cannot be used, the reason."""

    host: str
    kind: DeviceKind
    problem: str | None


def planned_device(run: RunFolder) -> DeviceKind | None:
    """Returns the plan's kind of device. Without one it is `cuda` if torch and the driver offer GPUs, or else None."""
    plan = run.read_plan()
    if plan and plan.device:
        return plan.device
    return "cuda" if torch.version.cuda and gpus_are_offered() else None


def _gpu_problem(index: int) -> str | None:
    count = torch.cuda.device_count()
    if index >= count:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hidden = f" (CUDA_VISIBLE_DEVICES={visible})" if visible else ""
        return (
            f"{os.environ.get('LOCAL_WORLD_SIZE', index + 1)} ranks were started there, but torch finds "
            f"{count} GPU{'' if count == 1 else 's'}{hidden}. Start one rank for each GPU, or make more visible."
        )
    try:
        name, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
        if problem := card_problem(name, capability):
            return problem
        torch.cuda.set_device(index)
        torch.ones(1, device=f"cuda:{index}").item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return f"GPU {index} does not run a kernel ({first_line(error)}). Check `nvidia-smi`, or use another GPU."
    return None


def find_device(planned: DeviceKind | None, local_rank: int, distributed: bool) -> FoundDevice:
    """Finds this rank's device and checks it against the `planned` kind. A working GPU becomes the current one."""
    kind: DeviceKind = "cpu"
    if torch.cuda.is_available():
        kind = "cuda"
    elif torch.backends.mps.is_available() and not distributed:
        kind = "mps"
    host, problem = socket.gethostname(), None
    if planned == "cuda" and kind != "cuda":
        problem = f"This run needs a GPU, but torch finds none on {host}. {availability_problem()}"
    elif planned and planned != kind:
        problem = f"This run is planned for {_NAMES[planned]}, but would use {_NAMES[kind]} on {host}. {_PLAN_AGAIN}"
    elif kind == "cuda" and (cause := _gpu_problem(local_rank)):
        problem = f"A rank on {host} cannot use its GPU. {cause}"
    return FoundDevice(host, kind, problem)


def first_problem(found: Sequence[FoundDevice]) -> str | None:
    """Explains why these ranks cannot train together: one has a bad device, or only some have a GPU."""
    if bad := [device for device in found if device.problem]:
        others = sorted({device.host for device in bad} - {bad[0].host})
        return f"{bad[0].problem}" + (f" Ranks on {', '.join(others)} cannot start either." if others else "")
    with_gpu = [device.host for device in found if device.kind == "cuda"]
    without = [device.host for device in found if device.kind != "cuda"]
    if with_gpu and without:
        return (
            f"torch finds a GPU on {with_gpu[0]}, but none on {', '.join(sorted(set(without)))}. "
            "Run `shardrun doctor` there, or use other nodes."
        )
    return None
