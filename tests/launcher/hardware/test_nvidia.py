"""The driver's library is replaced: there is no GPU to ask."""

from types import SimpleNamespace

import pynvml
import pytest

from shardrun.launcher.hardware import detect_hardware, nvidia

GIB = 2**30
CARDS = ("GPU-aa11", "GPU-aa22", "GPU-bb33")
SLICE = "MIG-cc44"


@pytest.fixture
def gpus(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "550.54",
        "nvmlSystemGetCudaDriverVersion": lambda: 12040,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": CARDS.__getitem__,
        "nvmlDeviceGetUUID": str,
        "nvmlDeviceGetName": lambda handle: "NVIDIA A100-SXM4-80GB" + " MIG 1g.10gb" * (handle == SLICE),
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(
            total=(10 if handle == SLICE else 80) * GIB, free=9 * GIB
        ),
        "nvmlDeviceGetCudaComputeCapability": lambda handle: (8, 0),
        "nvmlDeviceGetNvLinkState": lambda handle, link: 1 if handle == CARDS[0] else unsupported(),
        "nvmlDeviceGetMigMode": lambda handle: [1, 1] if handle == CARDS[2] else unsupported(),
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda handle, index: SLICE if index == 1 else unsupported(),
    }
    for name, function in calls.items():
        monkeypatch.setattr(pynvml, name, function)
    driver = nvidia.read_driver()
    assert driver.cuda == (12, 4)
    return driver.gpus


def test_cards_links_and_slices_are_read(gpus):
    assert [gpu.nvlink for gpu in gpus] == [True, False, False]
    whole, part = gpus[0].device, gpus[2].slices[0].device
    assert (whole.memory, whole.used_by_others, whole.half_flops) == (80 * GIB, 71 * GIB, 312e12)
    assert (part.mig, part.memory, part.half_flops) == (True, 10 * GIB, 312e12 / 8)


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("1,0", [CARDS[1], CARDS[0]]),
        ("GPU-aa2, GPU-aa11", [CARDS[1], CARDS[0]]),
        ("0,7,1", [CARDS[0]]),
        ("GPU-aa", []),
        ("0,0", []),
        ("", []),
        ("-1", []),
        (SLICE, [SLICE]),
        (None, [SLICE]),
    ],
)
def test_cuda_visible_devices(gpus, variable, expected):
    assert [gpu.uuid for gpu in nvidia.visible_gpus(gpus, variable)] == expected


@pytest.mark.gpu
def test_detection_agrees_with_torch():
    import torch

    devices = detect_hardware().devices
    assert len(devices) == torch.cuda.device_count()
    assert devices[0].capability == torch.cuda.get_device_capability(0)
    assert devices[0].memory == pytest.approx(torch.cuda.get_device_properties(0).total_memory, rel=0.05)
