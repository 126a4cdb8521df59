"""Explains why the installed torch cannot use this machine's GPUs, for both the launcher and the ranks.

Each `*_problem` function returns a message with the cause and the remedy, or None if nothing is wrong.
"""

import os
import re
from typing import NamedTuple

import pynvml

_REINSTALL = "Install a torch from https://pytorch.org/get-started/locally/ that is built for"
# The values of CUDA_VISIBLE_DEVICES that ask for no GPU. Slurm sets the last one.
_NO_GPU_WANTED = ("", "-1", "NoDevFiles")


class _Driver(NamedTuple):
    version: str
    cuda: tuple[int, int]
    gpus: int


def _driver() -> _Driver | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        newest = (cuda // 1000, cuda % 1000 // 10)
        return _Driver(pynvml.nvmlSystemGetDriverVersion(), newest, pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()


def gpus_are_offered() -> bool:
    """Whether NVIDIA's driver lists a GPU, and the user has not asked for none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPU_WANTED:
        return False
    driver = _driver()
    return bool(driver and driver.gpus)


def build_problem() -> str | None:
    """Reports a CPU-only build of torch. It needs no GPU, so it also works on a login node."""
    import torch

    if torch.version.cuda or torch.version.hip:
        return None
    return f"torch {torch.__version__} is a CPU build. {_REINSTALL} these GPUs."


def availability_problem() -> str | None:
    """Explains why torch finds no GPU, without creating a CUDA context."""
    import torch

    if torch.cuda.is_available():
        return None
    if problem := build_problem():
        return problem
    driver, built_for = _driver(), torch.version.cuda
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # A driver runs every CUDA release of its own major version.
    old = driver and built_for and int(built_for.partition(".")[0]) > driver.cuda[0]
    if driver and old and visible not in _NO_GPU_WANTED:
        return (
            f"torch is built for CUDA {built_for}, and driver {driver.version} runs only up to CUDA "
            f"{driver.cuda[0]}.{driver.cuda[1]}. {_REINSTALL} CUDA {driver.cuda[0]}, or update the driver."
        )
    gpus = driver.gpus if driver else 0
    first = (visible or "").partition(",")[0].strip()
    if visible is not None and (visible in _NO_GPU_WANTED or (gpus and not _may_name_a_gpu(first, gpus))):
        return f"CUDA_VISIBLE_DEVICES={visible} hides every GPU. Correct or unset it."
    if not gpus:
        return (
            "No working GPU driver lists a GPU. Check `nvidia-smi` or `rocm-smi`, and that the job or the "
            "container was given GPUs (--gres, --gpus, --nv)."
        )
    check = f" Check CUDA_VISIBLE_DEVICES={visible} too." if visible else ""
    return (
        "The driver lists GPUs, but CUDA does not start. "
        f"`python -c 'import torch; torch.cuda.init()'` prints why.{check}"
    )


def _may_name_a_gpu(entry: str, gpus: int) -> bool:
    return int(entry) < gpus if entry.isdigit() else entry.startswith(("GPU-", "MIG-"))


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Machine code (`sm_86`) runs on later chips of its generation, and PTX (`compute_86`) on all later ones."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", architecture)
    if match is None:
        return True
    built_for = (int(match[2]), int(match[3]))
    if match[4] == "a":
        return built_for == capability
    return built_for <= capability and (built_for[0] == capability[0] or match[1] == "compute")


def card_problem(name: str, capability: tuple[int, int] | None) -> str | None:
    """Reports that torch has no kernels for an NVIDIA GPU of this compute capability. The GPU need not be present."""
    import torch

    if capability is None or torch.version.cuda is None:
        return None
    architectures = torch.cuda.get_arch_list()
    if architectures:
        supported = any(_runs_on(architecture, capability) for architecture in architectures)
    else:  # Some releases list none on a machine without a GPU. CUDA 13 dropped all before Turing.
        supported = capability >= (7, 5) or int(torch.version.cuda.partition(".")[0]) < 13
    if supported:
        return None
    wanted = "CUDA 12.6" if capability < (7, 5) else "a newer CUDA"
    return (
        f"torch {torch.__version__} has no kernels for {name} (compute capability "
        f"{capability[0]}.{capability[1]}). {_REINSTALL} {wanted}, or use other GPUs."
    )
