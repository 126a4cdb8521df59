"""The profile of the machine that this process runs on."""

import os
import platform
import shutil
from pathlib import Path

from shardrun.launcher.hardware.libraries import find_libraries, installed_version
from shardrun.launcher.hardware.nvidia import joined_by_nvlink, read_driver, visible_gpus
from shardrun.launcher.hardware.profile import Hardware, name_of
from shardrun.trainer.distributed.cuda_support import availability_problem, card_problem, gpus_are_offered
from shardrun.trainer.planning.device import Device
from shardrun.trainer.planning.host import local_cpu, local_host

# The files of AMD's driver, and of NVIDIA's where NVML may be missing: in a container, on Jetson, under WSL.
_DEVICE_FILES = ("/dev/kfd", "/dev/nvidiactl", "/dev/nvmap", "/dev/dxg")


def _devices_from_torch() -> list[Device]:
    import torch

    from shardrun.trainer.planning.local import cuda_device, mps_device

    if torch.cuda.is_available():
        return [cuda_device(index, look_at_use=False) for index in range(torch.cuda.device_count())]
    return [mps_device()] if torch.backends.mps.is_available() else []


def _accelerators() -> tuple[list[Device], bool]:
    """Return the GPUs that the ranks will see, and whether NVLink joins them."""
    torch_build = (installed_version("torch") or "").partition("+")[2]
    if torch_build == "cpu":
        return [], False
    driver = read_driver()
    if driver and driver.gpus:
        gpus = visible_gpus(driver.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
        return [gpu.device for gpu in gpus], joined_by_nvlink(gpus)
    if driver or any(Path(file).exists() for file in _DEVICE_FILES) or platform.system() == "Darwin":
        return _devices_from_torch(), False
    return [], False


def _gpu_problem(devices: list[Device]) -> str | None:
    if not any(device.kind == "cuda" for device in devices) and not gpus_are_offered():
        return None
    problems = (card_problem(device.name, device.capability) for device in devices)
    return availability_problem() or next(filter(None, problems), None)


def detect_hardware(try_imports: bool = False, check_gpus: bool = True) -> Hardware:
    """Profile this machine.

    `try_imports` imports each optional library to see that it works, which takes seconds. Otherwise an installed
    library is assumed to work. With `check_gpus` false, torch is not asked whether it can use the GPUs.
    """
    host = local_host()
    devices, nvlink = _accelerators()
    devices = devices or [local_cpu(host)]
    return Hardware(
        name=name_of(devices),
        devices=devices,
        host=host,
        nvlink=nvlink,
        gpu_problem=_gpu_problem(devices) if check_gpus else None,
        disk_free=shutil.disk_usage(Path.cwd()).free,
        libraries=find_libraries(try_imports),
    )
