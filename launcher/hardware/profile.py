"""A hardware profile: what `shardrun hardware` prints and saves, and the planner reads."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.units import format_size
from shardrun.trainer.config.yaml_text import read_mapping
from shardrun.trainer.fit.device import Device, Host, Profile

Speed = Annotated[float, Field(gt=0)]


class Library(Profile):
    version: str | None = None
    """None when it is not installed."""
    problem: str | None = None
    """Why an installed library does not import."""

    @property
    def works(self) -> bool:
        return self.version is not None and self.problem is None


class Hardware(Profile):
    name: str
    devices: Annotated[list[Device], Field(min_length=1)]
    """One node's GPUs, or its processor as one device."""
    host: Host
    nodes: Annotated[int, Field(ge=1)] = 1
    nvlink: bool = False
    network_gb_per_s: Speed | None = None
    """Between two nodes, in gigabytes. `shardrun doctor` measures it."""
    disk_free: int | None = None
    libraries: dict[str, Library] = Field(default_factory=dict)
    """A library that is not listed is taken to work."""
    cost: float | None = None
    """A rank among the catalogue's entries."""

    @property
    def kind(self) -> str:
        return self.devices[0].kind

    def has(self, library: str) -> bool:
        return library not in self.libraries or self.libraries[library].works


def name_of(devices: Sequence[Device], nodes: int = 1) -> str:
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
        rows.append(("links", "NVLink" if hardware.nvlink else "PCIe"))
    rows.append(("host", f"{hardware.host.cores} cores, {format_size(hardware.host.memory)} of RAM"))
    if hardware.nodes > 1:
        rows.append(("nodes", str(hardware.nodes)))
    if hardware.disk_free is not None:
        rows.append(("disk", f"{format_size(hardware.disk_free)} free"))
    for name, library in hardware.libraries.items():
        broken = f", but it does not import: {library.problem}" if library.problem else ""
        rows.append((name, f"{library.version}{broken}" if library.version else "not installed"))
    return "\n".join(f"{label:<14}{text}" for label, text in rows)


def list_hardware(entries: Sequence[Hardware]) -> str:
    rows = [("name", "devices", "memory", "host RAM", "cost rank")]
    for entry in entries:
        sizes = (format_size(entry.devices[0].memory), format_size(entry.host.memory))
        rows.append((entry.name, name_of(entry.devices), *sizes, f"{entry.cost:g}"))
    return "\n".join("".join(f"{cell:<13}" for cell in row).rstrip() for row in rows)
