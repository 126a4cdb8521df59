"""`shardrun doctor`: checks that this machine can train, each with a remedy if it fails."""

import os
import shutil
import sysconfig
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.requirements import Requirement

from shardrun.launcher.diagnostics.all_reduce import AllReduceFailed, measure_all_reduce
from shardrun.launcher.hardware import Hardware, detect_hardware
from shardrun.launcher.hardware.libraries import installed_version
from shardrun.launcher.hardware.nvidia import Driver, read_driver
from shardrun.trainer.run.progress import activity
from shardrun.trainer.util.errors import install_command
from shardrun.trainer.util.packages import NEEDED_ONLY_FOR, pip_command
from shardrun.trainer.util.units import format_size

GIB = 2**30
_STACK = ("shardrun", "torch", "transformers", "accelerate", "peft", "datasets", "deepspeed", "bitsandbytes")
# Every other optional library has an extra of its own name.
_EXTRAS = {"flash-attn": "flash", "bitsandbytes": "quantization", "liger-kernel": "liger"}
_NEEDED_FOR = {
    "deepspeed": "the zero backends",
    "flash-attn": "flash attention with dropout or soft-capping",
    "bitsandbytes": "4-bit, 8-bit and adamw-8bit",
    "liger-kernel": "fused kernels on a GPU",
    "causal-conv1d": "fast hybrid models on a GPU",
    "flash-linear-attention": "fast gated delta networks, such as Qwen3.5's, on a GPU",
    "mamba-ssm": "fast Mamba layers on a GPU",
}


class Finding(NamedTuple):
    """The result of one check: a line of the output, and what to do about it."""

    name: str
    state: Literal["ok", "warning", "failed"]
    """A warning rules out some jobs, and a failure all. Under --train, a failure rules out that run's settings."""
    detail: str
    remedy: str | None = None


def check_versions(packages: tuple[str, ...] = _STACK) -> Finding:
    """Check that the installed packages meet each other's requirements."""
    versions = {package: version for package in packages if (version := installed_version(package))}
    conflicts, wanted = [], []
    for package in versions:
        for requirement in map(Requirement, metadata.requires(package) or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
                continue
            found = installed_version(requirement.name)
            if found is None and requirement.name in NEEDED_ONLY_FOR:
                continue
            if found is None or not requirement.specifier.contains(found, prereleases=True):
                wanted.append(f"'{requirement.name}{requirement.specifier}'")
                conflicts.append(f"{package} needs {wanted[-1]} and finds {found or 'none'}")
    if conflicts:
        return Finding("versions", "failed", "; ".join(conflicts), f"pip install {' '.join(wanted)}")
    return Finding("versions", "ok", ", ".join(f"{name} {version}" for name, version in versions.items()))


def check_driver(driver: Driver | None, torch_cuda: str | None, hardware: Hardware) -> Finding:
    """Check that the NVIDIA driver supports torch's CUDA version, and that the GPUs are visible and idle."""
    reinstall = "Install the torch that https://pytorch.org/get-started/locally/ gives for"
    if driver is None or not driver.gpus:
        what = "no GPU is found, so training runs on the CPU" if hardware.kind == "cpu" else hardware.name
        return Finding("driver", "ok", what)
    newest = "CUDA {}.{}".format(*driver.cuda)
    if torch_cuda is None:
        return Finding(
            "driver", "warning", "there are GPUs, but torch is a CPU build", f"{reinstall} {newest}."
        )
    if int(torch_cuda.partition(".")[0]) > driver.cuda[0]:
        detail = f"torch is built for CUDA {torch_cuda}, and driver {driver.version} runs up to {newest}"
        return Finding("driver", "failed", detail, f"{reinstall} {newest}, or update the driver.")
    if hardware.kind == "cpu":
        return Finding("driver", "warning", "no GPU is visible", "Correct or unset CUDA_VISIBLE_DEVICES.")
    if busy := [str(index) for index, device in enumerate(hardware.devices) if device.used_by_others]:
        remedy = "End the other processes, or choose other GPUs with CUDA_VISIBLE_DEVICES."
        return Finding("driver", "warning", f"GPU {', '.join(busy)} is in use", remedy)
    return Finding("driver", "ok", f"{driver.version} runs torch's CUDA {torch_cuda} on {hardware.name}")


def check_libraries(hardware: Hardware) -> Iterator[Finding]:
    for name, library in hardware.libraries.items():
        if library.problem:
            remedy = f"pip install --force-reinstall --no-deps --no-cache-dir {name}, or uninstall it."
            yield Finding(name, "warning", f"{library.version} does not import: {library.problem}", remedy)
        elif library.version:
            yield Finding(name, "ok", f"{library.version} imports")
        else:
            extra = install_command(_EXTRAS.get(name, name))
            yield Finding(name, "ok", f"not installed; needed only for {_NEEDED_FOR[name]} ({extra})")


def check_readers() -> Iterator[Finding]:
    """Warn of each missing package that only some data formats or metrics need."""
    for name, use in NEEDED_ONLY_FOR.items():
        if not installed_version(name):
            yield Finding(name, "warning", f"not installed; needed only for {use}", pip_command(name))


def _check_tools(name: str, what: str, tools: Mapping[str, tuple[object, str]], alternative: str) -> Finding:
    """Report whether `what` can be built. `tools` maps each tool to whether it was found, and how to install it."""
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    tools = {**tools, "Python's headers": (headers, "install python3-dev")}
    if missing := {tool: remedy for tool, (found, remedy) in tools.items() if not found}:
        remedy = f"{alternative}, or {', '.join(missing.values())}."
        return Finding(name, "warning", f"{what} need {', '.join(missing)}", remedy)
    return Finding(name, "ok", f"{what} can be built: found {', '.join(tools)}")


def check_triton_compiler() -> Finding:
    """Check for a C compiler ($CC, gcc or clang), with which Triton builds a launcher for each Liger kernel."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    tools = {"a C compiler": (any(map(shutil.which, compilers)), "install gcc")}
    return _check_tools("triton", "Liger's kernels", tools, "Set execution.kernels=plain")


def check_compiler(hardware: Hardware) -> Finding:
    """Check for the tools that DeepSpeed needs to build its ops."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    tools = {
        "a C++ compiler": (shutil.which(os.environ.get("CXX", "c++"), path=path), "install g++"),
        "ninja": (shutil.which("ninja", path=path), "pip install ninja"),
    }
    if hardware.kind == "cuda" and not hardware.devices[0].rocm:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        nvcc = shutil.which("nvcc", path=f"{toolkit}{os.pathsep}{path}")
        tools["nvcc"] = (nvcc, "load or install the CUDA toolkit and set CUDA_HOME")
    return _check_tools("compiler", "DeepSpeed's ops", tools, "Use ddp or fsdp")


def check_space(name: str, folder: Path, wanted_bytes: int, remedy: str) -> Finding:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not os.access(existing, os.W_OK):
        return Finding(name, "warning", f"{existing} cannot be written to", remedy)
    free = shutil.disk_usage(existing).free
    detail = f"{format_size(free)} free in {folder}"
    return Finding(name, "ok", detail) if free >= wanted_bytes else Finding(name, "warning", detail, remedy)


def check_hub() -> Finding:
    from huggingface_hub import HfApi, constants, get_session, get_token

    if constants.HF_HUB_OFFLINE:
        return Finding("hub", "ok", "HF_HUB_OFFLINE is set, so models come from folders and the cache")
    try:
        answer = get_session().head(
            f"{constants.ENDPOINT}/openai-community/gpt2/resolve/main/config.json", timeout=10
        )
        problem = f"answers with status {answer.status_code}" if answer.status_code >= 400 else None
    except Exception as error:  # The Hub's client changes its HTTP library between releases.
        problem = f"does not answer ({type(error).__name__}: {error})"
    if problem:
        remedy = "Set HTTPS_PROXY, or use model folders. `shardrun submit` downloads before it queues a job."
        return Finding("hub", "warning", f"{constants.ENDPOINT} {problem}", remedy)
    if get_token() is None:
        return Finding("hub", "ok", f"{constants.ENDPOINT} answers; gated models need HF_TOKEN")
    try:
        return Finding("hub", "ok", f"{constants.ENDPOINT} answers, signed in as {HfApi().whoami()['name']}")
    except Exception as error:  # That HTTP library's errors have no common class.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return Finding("hub", "warning", f"signing in failed ({cause})", "Set HF_TOKEN to a valid token.")


def default_processes(hardware: Hardware) -> int:
    """Return the ranks per node to test with: one per GPU, or two on a CPU so that collectives run."""
    return 2 if hardware.kind == "cpu" else len(hardware.devices)


def check_all_reduce(hardware: Hardware, processes: int | None) -> Finding:
    try:
        result = measure_all_reduce(processes or default_processes(hardware))
    except AllReduceFailed as error:
        remedy = (
            "Run again with NCCL_DEBUG=INFO. Between nodes, set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to "
            "their shared interface; within one, try NCCL_P2P_DISABLE=1."
        )
        return Finding("all-reduce", "failed", str(error), remedy)
    ranks = f"{result.ranks} rank{'s' if result.ranks > 1 else ''}"
    nodes = f"{result.nodes} node{'s' if result.nodes > 1 else ''}"
    speed = f", {result.gb_per_s:.2f} GB/s" if result.ranks > 1 else ""
    return Finding("all-reduce", "ok", f"{ranks} on {nodes} over {result.backend}: the sum is right{speed}")


def check_local_driver(hardware: Hardware) -> Finding:
    if (driver := read_driver()) is None:
        return check_driver(None, None, hardware)
    import torch

    return check_driver(driver, torch.version.cuda, hardware)


def examine(processes: int | None = None) -> Iterator[Finding]:
    """Run the checks of `shardrun doctor`, yielding each finding as soon as it is known."""
    from huggingface_hub import constants

    yield check_versions()
    with activity("Trying the libraries"):
        hardware = detect_hardware(try_imports=True)
    yield check_local_driver(hardware)
    yield from check_libraries(hardware)
    yield from check_readers()
    if hardware.libraries["deepspeed"].version:
        yield check_compiler(hardware)
    if hardware.kind == "cuda" and hardware.libraries["liger-kernel"].version:
        yield check_triton_compiler()
    if (shared := Path("/dev/shm")).is_dir():
        yield check_space("shared memory", shared, GIB, "In Docker, add --shm-size=8g or --ipc=host.")
    yield check_space("run disk", Path.cwd(), 10 * GIB, "Set `output` to a folder on a larger disk.")
    yield check_space("cache disk", Path(constants.HF_HOME), 20 * GIB, "Set HF_HOME to a larger disk.")
    yield check_hub()
    with activity("Starting ranks for an all-reduce"):
        finding = check_all_reduce(hardware, processes)
    yield finding


def describe_finding(finding: Finding) -> str:
    line = f"{finding.state:<9}{finding.name:<14} {finding.detail}"
    return f"{line}\n{'':<24}{finding.remedy}" if finding.remedy else line
