"""A hardware profile: what `shardrun hardware` prints and saves, and the planner reads."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from shardrun.trainer.planning.device import Device, Host, Profile
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.text_table import format_table
from shardrun.trainer.util.units import format_size
from shardrun.trainer.util.yaml_text import read_mapping

Speed = Annotated[float, Field(gt=0)]


class Library(Profile):
    """An optional library as it is installed."""

    version: str | None = None
    problem: str | None = None
    """Why an installed library does not import."""


class Hardware(Profile):
    """One or more identical nodes, in as much detail as planning needs."""

    name: str
    devices: Annotated[list[Device], Field(min_length=1)]
    """One node's GPUs, or its processor as one device."""
    host: Host
    nodes: Annotated[int, Field(ge=1)] = 1
    nvlink: bool = False
    """Whether NVLink, or AMD's Infinity Fabric, joins all of a node's GPUs."""
    gpu_problem: str | None = None
    """Why the installed torch cannot use the GPUs that the driver lists, with the remedy."""
    network_gb_per_s: Speed | None = None
    """The bandwidth between two nodes, in gigabytes per second. `shardrun doctor` measures it."""
    disk_free: int | None = None
    libraries: dict[str, Library] = Field(default_factory=dict)
    """The optional libraries, by package name. One that is not listed is assumed to work."""
    cost: float | None = None
    """A relative cost, which only orders the catalogue's entries and a partition's kinds of node."""

    @property
    def kind(self) -> str:
        return self.devices[0].kind

    def has(self, library: str) -> bool:
        found = self.libraries.get(library)
        return found is None or (found.version is not None and found.problem is None)


def name_of(devices: Sequence[Device], nodes: int = 1) -> str:
    """Name the hardware by its devices, such as `2 nodes of 8 x a100-80gb`."""
    counts = Counter(device.name for device in devices)
    node = " + ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())
    return node if nodes == 1 else f"{nodes} nodes of {node}"


def on_nodes(node: Hardware, nodes: int) -> Hardware:
    return node.model_copy(update={"nodes": nodes, "name": name_of(node.devices, nodes)})


def read_profile(path: Path) -> Hardware:
    try:
        return Hardware.model_validate(read_mapping(path))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"])
        raise UserError(
            f"{path} is not a hardware profile: {key}: {problem['msg']}. "
            "Write one with `shardrun hardware --out FILE`."
        ) from None


def _describe_device(device: Device) -> str:
    facts = [format_size(device.memory)]
    if device.free_memory is not None:
        facts.append(f"{format_size(device.free_memory)} free")
    if device.capability:
        facts.append("compute capability {}.{}".format(*device.capability))
    flags = {"ROCm": device.rocm, "a MIG slice": device.mig, "bf16": device.bf16, "no bf16": not device.bf16}
    return f"{device.name}: " + ", ".join(facts + [name for name, is_set in flags.items() if is_set])


def describe_hardware(hardware: Hardware) -> str:
    rows = [("hardware", hardware.name)]
    if hardware.kind == "cpu":
        rows.append(("processor", _describe_device(hardware.devices[0])))
    else:
        rows += [(f"GPU {index}", _describe_device(device)) for index, device in enumerate(hardware.devices)]
    if len(hardware.devices) > 1:
        fast = "Infinity Fabric" if hardware.devices[0].rocm else "NVLink"
        rows.append(("links", fast if hardware.nvlink else "PCIe"))
    if hardware.gpu_problem:
        rows.append(("warning", hardware.gpu_problem))
    rows.append(("host", f"{hardware.host.cores} cores, {format_size(hardware.host.memory)} of RAM"))
    if hardware.nodes > 1:
        rows.append(("nodes", str(hardware.nodes)))
    if hardware.disk_free is not None:
        rows.append(("disk", f"{format_size(hardware.disk_free)} free"))
    for name, library in hardware.libraries.items():
        broken = f", but it does not import: {library.problem}" if library.problem else ""
        rows.append((name, f"{library.version}{broken}" if library.version else "not installed"))
    return format_table(rows)


def list_hardware(entries: Sequence[Hardware]) -> str:
    rows = [("name", "devices", "memory", "host RAM", "cost rank")]
    for entry in entries:
        sizes = (format_size(entry.devices[0].memory), format_size(entry.host.memory))
        rows.append((entry.name, name_of(entry.devices), *sizes, f"{entry.cost:g}"))
    return format_table(rows, right=(2, 3, 4))
