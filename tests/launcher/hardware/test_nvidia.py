"""The driver's library is replaced: there is no GPU to ask."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from shardrun.launcher.hardware import detect_hardware, libraries, nvidia
from shardrun.launcher.hardware.remembered import profile_this_machine
from support.gpus import H100, fake_driver, fake_torch, unsupported

GIB = 2**30
CARDS = ("GPU-aa11", "GPU-aa22", "GPU-bb33")
SLICE = "MIG-cc44"


@pytest.fixture
def gpus(monkeypatch):
    fake_driver(monkeypatch, count=len(CARDS))
    calls = {
        "nvmlDeviceGetHandleByIndex": CARDS.__getitem__,
        "nvmlDeviceGetUUID": str,
        "nvmlDeviceGetName": lambda handle: "NVIDIA A100-SXM4-80GB" + " MIG 1g.10gb" * (handle == SLICE),
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(
            total=(10 if handle == SLICE else 80) * GIB, free=9 * GIB
        ),
        "nvmlDeviceGetCudaComputeCapability": lambda handle: (8, 0),
        "nvmlDeviceGetP2PStatus": lambda *pair: unsupported() if CARDS[2] in pair else 0,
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
    assert [gpu.nvlink_peers for gpu in gpus] == [{CARDS[1]}, {CARDS[0]}, set()]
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


@pytest.mark.parametrize(
    ("linked", "visible", "joined"),
    [
        (lambda first, second: True, "0,1,2,3", True),
        (lambda first, second: abs(first - second) == 1, "0,3,1,2", True),
        (lambda first, second: first // 2 == second // 2, "0,1,2,3", False),
        (lambda first, second: first // 2 == second // 2, "1,2", False),
        (lambda first, second: first // 2 == second // 2, "2,3", True),
    ],
)
def test_bridges_between_pairs_are_not_full_nvlink(monkeypatch, linked, visible, joined):
    fake_driver(monkeypatch, count=4, linked=linked)
    fake_torch(monkeypatch, card=H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert detect_hardware().nvlink == joined


@pytest.mark.gpu
def test_detection_agrees_with_torch():
    import torch

    devices = detect_hardware().devices
    assert len(devices) == torch.cuda.device_count()
    assert devices[0].capability == torch.cuda.get_device_capability(0)
    assert devices[0].memory == pytest.approx(torch.cuda.get_device_properties(0).total_memory, rel=0.05)


def test_the_libraries_are_tried_again_only_after_a_change(monkeypatch, tmp_path):
    tried = []
    monkeypatch.setenv("SHARDRUN_CACHE", str(tmp_path))
    monkeypatch.setattr(libraries, "import_problem", lambda module: tried.append(module) or "broken")
    monkeypatch.setattr(libraries, "installed_version", {"deepspeed": "1"}.get)
    (site := tmp_path / "site-packages").mkdir()
    os.utime(site, (0, 0))
    monkeypatch.syspath_prepend(site)
    assert [profile_this_machine().libraries["deepspeed"].problem for _ in range(2)] == ["broken"] * 2
    assert tried == ["deepspeed"]
    (site / "new_package").mkdir()
    profile_this_machine()
    assert tried == ["deepspeed"] * 2
