"""NVIDIA's GPUs as the driver lists them, without starting a CUDA context on any."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pynvml

from shardrun.trainer.fit.device import Device, with_speed


@dataclass(frozen=True)
class Gpu:
    uuid: str
    device: Device
    nvlink: bool = False
    slices: tuple["Gpu", ...] = ()


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: tuple[int, int]
    """The newest CUDA that it runs."""
    gpus: list[Gpu]


def _has_nvlink(handle: Any) -> bool:
    with suppress(pynvml.NVMLError):
        return any(
            pynvml.nvmlDeviceGetNvLinkState(handle, link) for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
        )
    return False


def _device(handle: Any, parent: Any, mig: bool) -> Device:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    device = Device(
        kind="cuda",
        name=pynvml.nvmlDeviceGetName(handle),
        memory=memory.total,
        free_memory=memory.free,
        capability=pynvml.nvmlDeviceGetCudaComputeCapability(parent),
        mig=mig,
    )
    return with_speed(device)


def _slices(handle: Any) -> Iterator[Gpu]:
    try:
        enabled = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    except pynvml.NVMLError:
        return
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle) if enabled else 0):
        with suppress(pynvml.NVMLError):  # Most of the places for a slice are empty.
            part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            yield Gpu(pynvml.nvmlDeviceGetUUID(part), _device(part, handle, mig=True))


def _gpu(handle: Any) -> Gpu:
    slices = tuple(_slices(handle))
    # Inside a container, the memory of a card that is cut into slices may not be read.
    device = slices[0].device if slices else _device(handle, handle, mig=False)
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), device, not slices and _has_nvlink(handle), slices)


def read_driver() -> Driver | None:
    """None without a working driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            # A card of another job's cgroup is counted but cannot be opened.
            with suppress(pynvml.NVMLError):
                gpus.append(_gpu(pynvml.nvmlDeviceGetHandleByIndex(index)))
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        return Driver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10), gpus)
    finally:
        pynvml.nvmlShutdown()


def visible_gpus(gpus: Sequence[Gpu], cuda_visible_devices: str | None) -> list[Gpu]:
    """By CUDA's rules: the list ends at its first invalid entry, and a process sees at most one MIG slice."""
    chosen = list(gpus)
    if cuda_visible_devices is not None:
        chosen, everything = [], [*gpus, *(part for gpu in gpus for part in gpu.slices)]
        for entry in (entry.strip() for entry in cuda_visible_devices.split(",")):
            if entry.isdigit():
                matches = list(gpus[int(entry) : int(entry) + 1])
            else:
                matches = [gpu for gpu in everything if len(entry) > 4 and gpu.uuid.startswith(entry)]
            if len(matches) != 1:
                break
            if matches[0] in chosen:
                return []
            chosen += matches
    sliced = [gpu.slices[0] if gpu.slices else gpu for gpu in chosen if gpu.device.mig]
    return sliced[:1] or chosen
