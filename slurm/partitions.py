"""A partition's nodes and limits, from `sinfo` and `scontrol`."""

import difflib
import re
from collections import Counter
from dataclasses import dataclass, replace

from shardrun.slurm.commands import output
from shardrun.slurm.quantities import parse_time
from shardrun.trainer.util.errors import UserError

SINFO_FORMAT = "%N|%P|%c|%m|%G|%f|%l|%t"


@dataclass(frozen=True)
class ComputeNode:
    """A compute node. Its cores and memory are those that jobs can have."""

    name: str
    cores: int
    memory_mib: int
    gpus: dict[str, int]
    """The number of GPUs of each type. GPUs without a type are under the empty string."""
    features: frozenset[str]


@dataclass(frozen=True)
class Partition:
    """A partition's nodes, and its limits on one job. None is no limit."""

    name: str
    nodes: list[ComputeNode]
    max_seconds: int | None = None
    min_nodes: int = 1
    max_nodes: int | None = None
    max_cores_per_node: int | None = None
    max_mib_per_node: int | None = None
    max_mib_per_core: int | None = None
    state: str = "UP"


def parse_gres(text: str) -> dict[str, int]:
    """Count the GPUs of each type in a GRES string such as `gpu:a100:4(S:0-1)`."""
    gpus: Counter[str] = Counter()
    for entry in re.sub(r"\([^)]*\)", "", text).split(","):
        name, *parts = (part for part in entry.strip().split(":") if part != "no_consume")
        if name == "gpu":
            count = int(parts.pop()) if parts and parts[-1].isdigit() else 1
            gpus[":".join(parts)] += count
    return dict(+gpus)


def parse_sinfo(text: str) -> tuple[dict[str, list[ComputeNode]], str | None]:
    """Parse `sinfo` output in `SINFO_FORMAT` into each partition's nodes and the default partition's name."""
    partitions: dict[str, list[ComputeNode]] = {}
    default = None
    for line in text.splitlines():
        name, partition, cores, memory, gres, features, *_ = line.split("|")
        if partition.endswith("*"):
            default = partition = partition[:-1]
        listed = frozenset(features.split(",")) - {"(null)", ""}
        node = ComputeNode(name, int(cores.rstrip("+")), int(memory.rstrip("+")), parse_gres(gres), listed)
        partitions.setdefault(partition, []).append(node)
    return partitions, default


def _fields(line: str) -> dict[str, str]:
    """Parses a line of `scontrol --oneliner show`. A key's first value wins, since free text follows the real keys."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", line)))


def without_reserved(nodes: list[ComputeNode], shown: str) -> list[ComputeNode]:
    """Subtracts the reserved cores and memory, which `sinfo` counts in. `shown` is from `scontrol show node`."""
    details = {fields.get("NodeName"): fields for fields in map(_fields, shown.splitlines())}

    def usable(node: ComputeNode) -> ComputeNode:
        numbers = {key: int(value) for key, value in details.get(node.name, {}).items() if value.isdigit()}
        # Slurm before 22.05 has no CPUEfctv.
        reserved = numbers.get("CoreSpecCount", 0) * numbers.get("ThreadsPerCore", 1)
        cores = numbers.get("CPUEfctv") or node.cores - reserved
        return replace(node, cores=cores, memory_mib=node.memory_mib - numbers.get("MemSpecLimit", 0))

    return [usable(node) for node in nodes]


def satisfies(features: frozenset[str], constraint: str | None) -> bool:
    """Checks a node's features against a `--constraint` of the form `a&b` or `a|b`. Slurm has to check other forms."""
    if not constraint or re.search(r"[\[\]()*]", constraint) or {"&", "|"} <= set(constraint):
        return True
    return any(set(re.split("[&,]", option)) <= features for option in constraint.split("|"))


def read_partition(name: str | None) -> Partition:
    """Ask Slurm for a partition's nodes and limits. Without a name, it is the cluster's default partition."""
    partitions, default = parse_sinfo(output("sinfo", "--all", "--noheader", "--Node", "-o", SINFO_FORMAT))
    chosen = name or default
    if chosen is None or chosen not in partitions:
        nearest = difflib.get_close_matches(name or "", list(partitions), n=1)
        problem = f"has no partition {name!r}" if name else "has no default partition"
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise UserError(
            f"This cluster {problem}.{hint} Set slurm.partition to one of: {', '.join(partitions)}."
        )
    shown = output("scontrol", "--all", "--oneliner", "show", "partition", chosen)
    fields = _fields(shown)

    def limit(key: str) -> int | None:
        return int(fields[key]) or None if fields.get(key, "").isdigit() else None

    return Partition(
        name=chosen,
        nodes=without_reserved(partitions[chosen], output("scontrol", "--all", "--oneliner", "show", "node")),
        max_seconds=parse_time(fields["MaxTime"]),
        min_nodes=limit("MinNodes") or 1,
        max_nodes=limit("MaxNodes"),
        max_cores_per_node=limit("MaxCPUsPerNode"),
        max_mib_per_node=limit("MaxMemPerNode"),
        max_mib_per_core=limit("MaxMemPerCPU"),
        state=fields.get("State", "UP"),
    )
