"""A partition's nodes and limits, from `sinfo` and `scontrol`."""

import difflib
import re
from collections import Counter
from dataclasses import dataclass

from shardrun.slurm.commands import output
from shardrun.slurm.quantities import parse_time
from shardrun.trainer.config.errors import UserError

SINFO_FORMAT = "%N|%P|%c|%m|%G|%f|%l|%t"


@dataclass(frozen=True)
class Node:
    name: str
    cores: int
    memory_mib: int
    gpus: dict[str, int]
    """Counts by type. GPUs that the cluster gives no type are under the empty name."""
    features: frozenset[str]


@dataclass(frozen=True)
class Partition:
    name: str
    nodes: list[Node]
    max_seconds: int | None = None
    min_nodes: int = 1
    max_nodes: int | None = None
    max_cores_per_node: int | None = None
    max_mib_per_node: int | None = None
    max_mib_per_core: int | None = None
    state: str = "UP"


def parse_gres(text: str) -> dict[str, int]:
    gpus: Counter[str] = Counter()
    for entry in re.sub(r"\([^)]*\)", "", text).split(","):
        name, *parts = (part for part in entry.strip().split(":") if part != "no_consume")
        if name == "gpu":
            count = int(parts.pop()) if parts and parts[-1].isdigit() else 1
            gpus[":".join(parts)] += count
    return dict(+gpus)


def parse_sinfo(text: str) -> tuple[dict[str, list[Node]], str | None]:
    """Each partition's nodes, and the default partition."""
    partitions: dict[str, list[Node]] = {}
    default = None
    for line in text.splitlines():
        name, partition, cores, memory, gres, features, *_ = line.split("|")
        if partition.endswith("*"):
            default = partition = partition[:-1]
        listed = frozenset(features.split(",")) - {"(null)", ""}
        node = Node(name, int(cores.rstrip("+")), int(memory.rstrip("+")), parse_gres(gres), listed)
        partitions.setdefault(partition, []).append(node)
    return partitions, default


def satisfies(features: frozenset[str], constraint: str | None) -> bool:
    """Understands `a&b` and `a|b`. Any other expression is left for Slurm to judge."""
    if not constraint or re.search(r"[\[\]()*]", constraint) or {"&", "|"} <= set(constraint):
        return True
    return any(set(re.split("[&,]", option)) <= features for option in constraint.split("|"))


def read_partition(name: str | None) -> Partition:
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
    fields = dict(re.findall(r"(\w+)=(\S*)", shown))

    def limit(key: str) -> int | None:
        return int(fields[key]) or None if fields.get(key, "").isdigit() else None

    return Partition(
        name=chosen,
        nodes=partitions[chosen],
        max_seconds=parse_time(fields["MaxTime"]),
        min_nodes=limit("MinNodes") or 1,
        max_nodes=limit("MaxNodes"),
        max_cores_per_node=limit("MaxCPUsPerNode"),
        max_mib_per_node=limit("MaxMemPerNode"),
        max_mib_per_core=limit("MaxMemPerCPU"),
        state=fields.get("State", "UP"),
    )
