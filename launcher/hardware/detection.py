"""The profile of the machine that this process runs on."""

import os
import platform
import shutil
from pathlib import Path

from shardrun.launcher.hardware.libraries import find_libraries, installed_version
from shardrun.launcher.hardware.nvidia import read_driver, visible_gpus
from shardrun.launcher.hardware.profile import Hardware, name_of
from shardrun.trainer.fit.device import Device
from shardrun.trainer.fit.host import local_cpu, local_host


def _devices_from_torch() -> list[Device]:
    import torch

    from shardrun.trainer.fit.local import cuda_device, mps_device

    if torch.cuda.is_available():
        return [cuda_device(index, look_at_use=False) for index in range(torch.cuda.device_count())]
    return [mps_device()] if torch.backends.mps.is_available() else []


def _accelerators() -> tuple[list[Device], bool]:
    """The GPUs that the ranks will find, and whether NVLink joins them."""
    torch_build = (installed_version("torch") or "").partition("+")[2]
    if torch_build == "cpu":
        return [], False
    driver = read_driver()
    if driver and driver.gpus:
        gpus = visible_gpus(driver.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
        return [gpu.device for gpu in gpus], len(gpus) > 1 and all(gpu.nvlink for gpu in gpus)
    if driver or Path("/dev/kfd").exists() or platform.system() == "Darwin":
        return _devices_from_torch(), False
    return [], False


def detect_hardware(try_imports: bool = False) -> Hardware:
    """Trying the optional libraries' imports takes seconds; without it, installed counts as working."""
    host = local_host()
    devices, nvlink = _accelerators()
    devices = devices or [local_cpu(host)]
    return Hardware(
        name=name_of(devices),
        devices=devices,
        host=host,
        nvlink=nvlink,
        disk_free=shutil.disk_usage(Path.cwd()).free,
        libraries=find_libraries(try_imports),
    )
