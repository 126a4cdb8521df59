"""Stand-ins for what only a machine with NVIDIA's driver has. `patch` is a `pytest.MonkeyPatch`."""

import os
from types import SimpleNamespace

import pynvml
import pytest
import torch

from shardrun.trainer.config.launch_environment import LAUNCHER_PID

H100, V100 = ("NVIDIA H100 80GB HBM3", (9, 0)), ("Tesla V100-SXM2-32GB", (7, 0))
# What torch's CUDA 13 wheel is compiled for.
CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def fake_driver(patch, card=H100, count=1, cuda=12040, linked=lambda first, second: False):
    """NVML as driver 550 answers, with `count` cards. `linked` says which two NVLink joins."""
    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "550.54",
        "nvmlSystemGetCudaDriverVersion": lambda: cuda,
        "nvmlDeviceGetCount": lambda: count,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetUUID": "GPU-{}".format,
        "nvmlDeviceGetName": lambda _: card[0],
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=80 * 2**30, free=80 * 2**30),
        "nvmlDeviceGetCudaComputeCapability": lambda _: card[1],
        "nvmlDeviceGetMigMode": unsupported,
        "nvmlDeviceGetNvLinkState": lambda first, _: any(linked(first, other) for other in range(count)),
        "nvmlDeviceGetP2PStatus": lambda first, second, _: (
            pynvml.NVML_P2P_STATUS_OK if linked(first, second) else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED
        ),
    }
    for name, function in calls.items():
        patch.setattr(pynvml, name, function)
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def fake_torch(patch, cuda="13.0", card=None, count=1):
    """torch as a wheel for that CUDA (None: the CPU wheel), which finds `count` of `card`, or no GPU."""
    patch.setattr(torch.version, "cuda", cuda)
    version = "2.13.0" if cuda else "2.13.0+cpu"
    patch.setattr("shardrun.launcher.hardware.detection.installed_version", lambda _: version)
    calls = {
        "is_available": lambda: card is not None,
        "device_count": lambda: count if card else 0,
        "get_arch_list": lambda: CUDA_13_ARCHITECTURES if cuda else [],
        "get_device_name": lambda _: card[0],
        "get_device_capability": lambda _: card[1],
    }
    for name, function in calls.items():
        patch.setattr(torch.cuda, name, function)


def old_driver(on_rank=None):
    """A `before` of `runs.start`: the rank is on a node whose driver is too old for its torch."""
    patch = pytest.MonkeyPatch()
    if on_rank in (None, int(os.environ.get("RANK", 0))):
        patch.setattr("socket.gethostname", lambda: "bad-node")
        fake_driver(patch)
        fake_torch(patch)


def under_a_launcher(before):
    os.environ[LAUNCHER_PID] = "elsewhere:1"
    before()
