"""The cores and memory that this process may really use."""

import math
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from shardrun.trainer.planning.device import Device, Host

# What a recent server core sustains in fp32 matmuls. It is used only for time estimates.
_CORE_FLOPS = 6e10


def _cgroup_values(root: Path, controller: str, name: str) -> Iterator[list[str]]:
    """Yields a cgroup file's contents, split on spaces, for this process's group and each one above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError):
                yield (root / "sys/fs/cgroup" / controllers / folder / name).read_text().split()


def _cgroup_cores(root: Path) -> Iterator[int]:
    quotas = _cgroup_values(root, "cpu", "cpu.cfs_quota_us")
    periods = _cgroup_values(root, "cpu", "cpu.cfs_period_us")
    version_1 = [quota + period for quota, period in zip(quotas, periods, strict=False)]
    for quota, period in [*_cgroup_values(root, "cpu", "cpu.max"), *version_1]:
        if quota.isdigit():
            yield math.ceil(int(quota) / int(period))


def local_host(environ: Mapping[str, str] = os.environ, root: Path = Path("/")) -> Host:
    """This machine's cores and memory, within the limits of CPU affinity, cgroups and Slurm."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = [visible, *_cgroup_cores(root)]
    memory = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory.limit_in_bytes"):
        memory += [int(words[0]) for words in _cgroup_values(root, "memory", name) if words[0].isdigit()]

    def slurm(name: str) -> int:
        text = environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdigit() else 0

    cores.append(slurm("CPUS_ON_NODE"))
    memory += [slurm("MEM_PER_NODE") * 2**20, slurm("MEM_PER_CPU") * slurm("CPUS_ON_NODE") * 2**20]
    return Host(cores=min(filter(None, cores)), memory=min(filter(None, memory)))


def cpu_device(host: Host, name: str = "cpu", native_bf16: bool = False) -> Device:
    """Describes a host's processor as a device, with a rough speed from its number of cores."""
    flops = host.cores * _CORE_FLOPS
    return Device(
        kind="cpu",
        name=name,
        memory=host.memory,
        native_bf16=native_bf16,
        half_flops=flops * (2.5 if native_bf16 else 0.3),
        fp32_flops=flops,
    )


def local_cpu(host: Host, root: Path = Path("/")) -> Device:
    """Describes this machine's processor, with its name and bf16 support from /proc/cpuinfo."""
    facts: dict[str, str] = {}
    with suppress(OSError):
        for line in (root / "proc/cpuinfo").read_text().partition("\n\n")[0].splitlines():
            key, _, value = line.partition(":")
            facts[key.strip()] = value.strip()
    native_bf16 = bool({"avx512_bf16", "amx_bf16"} & set(facts.get("flags", "").split()))
    return cpu_device(host, facts.get("model name") or platform.machine() or "cpu", native_bf16)
