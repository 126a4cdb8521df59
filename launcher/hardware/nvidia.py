"""NVIDIA's GPUs as the driver lists them, without starting a CUDA context on any."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pynvml

from shardrun.trainer.planning.device import Device, with_speed


@dataclass(frozen=True)
class Gpu:
    """A card, or one MIG slice of a card."""

    uuid: str
    device: Device
    nvlink_peers: frozenset[str] = frozenset()
    """The UUIDs of the cards that NVLink joins this one to, directly or through a switch."""
    slices: tuple["Gpu", ...] = ()


@dataclass(frozen=True)
class Driver:
    """NVIDIA's driver, and the cards that this process may open."""

    version: str
    cuda: tuple[int, int]
    """The newest CUDA version that the driver supports."""
    gpus: list[Gpu]


def _nvlink_peers(handle: Any, handles: Sequence[Any]) -> Iterator[str]:
    for other in handles:
        with suppress(pynvml.NVMLError):
            if other is not handle and (
                pynvml.nvmlDeviceGetP2PStatus(handle, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
                == pynvml.NVML_P2P_STATUS_OK
            ):
                yield pynvml.nvmlDeviceGetUUID(other)


def joined_by_nvlink(gpus: Sequence[Gpu]) -> bool:
    """Return whether NVLink connects all the GPUs, directly or not. Bridges between pairs of them do not."""
    reached = {gpu.uuid for gpu in gpus[:1]}
    for _ in gpus:
        reached |= {gpu.uuid for gpu in gpus if gpu.nvlink_peers & reached}
    return len(reached) == len(gpus) > 1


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
    if not enabled:
        return
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError):  # Most MIG indices are unused.
            part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            yield Gpu(pynvml.nvmlDeviceGetUUID(part), _device(part, handle, mig=True))


def _gpu(handle: Any, handles: Sequence[Any]) -> Gpu:
    slices = tuple(_slices(handle))
    # Inside a container, the memory of a card that is cut into slices may not be read.
    device = slices[0].device if slices else _device(handle, handle, mig=False)
    peers = frozenset(() if slices else _nvlink_peers(handle, handles))
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), device, peers, slices)


def read_driver() -> Driver | None:
    """Query the driver through NVML. Returns None if there is no working driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        handles, gpus = [], []
        for index in range(pynvml.nvmlDeviceGetCount()):
            # A card of another job's cgroup is counted but cannot be opened.
            with suppress(pynvml.NVMLError):
                handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        for handle in handles:
            with suppress(pynvml.NVMLError):
                gpus.append(_gpu(handle, handles))
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        return Driver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10), gpus)
    finally:
        pynvml.nvmlShutdown()


def visible_gpus(gpus: Sequence[Gpu], cuda_visible_devices: str | None) -> list[Gpu]:
    """Return the GPUs that CUDA would expose for this value of CUDA_VISIBLE_DEVICES.

    By CUDA's rules, the list ends at its first invalid entry, and a process sees at most one MIG slice.
    """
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
