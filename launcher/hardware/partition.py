"""Groups a Slurm partition's nodes by their GPUs, and builds the hardware profile of any part of a group."""

import re
from dataclasses import dataclass

from shardrun.launcher.hardware.libraries import find_libraries
from shardrun.launcher.hardware.profile import Hardware, name_of
from shardrun.slurm.partitions import ComputeNode, Partition, read_partition, satisfies
from shardrun.trainer.planning.device import Device, Host, card_of, cards, cards_like, with_speed
from shardrun.trainer.planning.host import cpu_device
from shardrun.trainer.util.errors import UserError

# Some sites keep a part of a node's memory for the system without telling Slurm's users how much.
_ASKABLE_MEMORY = 0.95
_MIG_SLICE = re.compile(r"\dg\.(\d+)gb")


@dataclass(frozen=True)
class NodeGroup:
    """The nodes of a partition that have the same GPUs, or all its nodes taken without their GPUs."""

    partition: Partition
    nodes: list[ComputeNode]
    gpu_type: str | None
    """The type as `--gres` names it: empty for GPUs without a type, None for nodes without GPUs."""
    gpus_per_node: int
    device: Device | None
    """One of the GPUs. None for nodes without GPUs, and for a GPU that the catalogue does not know."""
    feature: str | None = None
    """The Slurm feature that distinguishes these nodes from others with the same `--gres` name."""

    @property
    def most_nodes(self) -> int:
        return min(len(self.nodes), self.partition.max_nodes or len(self.nodes))

    @property
    def most_gpus_per_node(self) -> int:
        """The GPUs that a job can use on a node. With MIG it is one: ranks cannot communicate between slices."""
        return 1 if self.device and self.device.mig else self.gpus_per_node

    def share(self, gpus: int) -> Host:
        """Return the share of a node's cores and memory that goes with `gpus` of its GPUs. 0 means the whole node."""
        part = gpus / max(sum(node.gpus.values()) for node in self.nodes) if gpus else 1.0
        limits = self.partition
        cores = max(1, int(min(node.cores for node in self.nodes) * part))
        cores = min(cores, limits.max_cores_per_node or cores)
        mib = max(1, int(min(node.memory_mib for node in self.nodes) * part * _ASKABLE_MEMORY))
        mib = min(mib, limits.max_mib_per_node or mib, cores * (limits.max_mib_per_core or mib))
        return Host(cores=cores, memory=mib * 2**20)

    def hardware(self, nodes: int, gpus: int, host: Host | None = None) -> Hardware:
        host = host or self.share(gpus)
        devices = [self.device] * gpus if self.device and gpus else [cpu_device(host)]
        card, features = card_of(devices[0]), " ".join(self.nodes[0].features).lower()
        return Hardware(
            name=f"{name_of(devices, nodes)} in partition {self.partition.name}",
            devices=devices,
            host=host,
            nodes=nodes,
            nvlink=gpus > 1
            and bool(card and card.always_has_nvlink)
            and "pcie" not in f"{self.gpu_type} {features}".lower(),
            libraries=find_libraries(try_imports=False),
            cost=card.cost * gpus * nodes if card else None,
        )


def identify_gpu(gpu_type: str, features: frozenset[str]) -> Device | None:
    """Find the GPU model from a node's GRES type and features, or None. If several sizes match, take the smallest."""
    named = cards_like(gpu_type)
    hinted = cards_like(" ".join([gpu_type, *sorted(features)]))
    if slice_ := _MIG_SLICE.search(gpu_type.lower()):
        parent = hinted[-1] if hinted else "a100-80gb"
        update = {"memory": int(int(slice_[1]) * 0.95 * 2**30), "mig": True}
        return with_speed(cards()[parent].device(f"{parent} MIG {slice_[0]}").model_copy(update=update))
    agreeing = [name for name in hinted if name in named or cards()[name].variant_of in named]
    names = (agreeing or named) if named else hinted
    return cards()[names[0]].device(names[0]) if names else None


def node_groups(partition: Partition, constraint: str | None = None) -> list[NodeGroup]:
    """Group the nodes that meet the constraint by their GPUs. A node with two types of GPU is in two groups.

    The last group holds all those nodes, taken without their GPUs.
    """
    nodes = [node for node in partition.nodes if satisfies(node.features, constraint)]
    if not nodes:
        known = ", ".join(sorted({feature for node in partition.nodes for feature in node.features}))
        raise UserError(
            f"No node of partition {partition.name} meets slurm.constraint={constraint}. "
            f"Its features are: {known or 'none'}."
        )
    kinds: dict[tuple[str, int, Device | None], list[ComputeNode]] = {}
    for node in nodes:
        for gpu_type, count in node.gpus.items():
            kinds.setdefault((gpu_type, count, identify_gpu(gpu_type, node.features)), []).append(node)
    groups = []
    for (gpu_type, count, device), members in kinds.items():
        rivals = [
            node
            for (other_type, _, other), others in kinds.items()
            if other != device and gpu_type in ("", other_type)
            for node in others
        ]
        own = frozenset.intersection(*(node.features for node in members))
        own = own.difference(*(node.features for node in rivals))
        groups.append(
            NodeGroup(partition, members, gpu_type, count, device, min(own) if rivals and own else None)
        )
    return [*groups, NodeGroup(partition, nodes, None, 0, None)]


def unknown_gpus(groups: list[NodeGroup]) -> UserError:
    types = " or ".join(sorted({repr(group.gpu_type) for group in groups if group.gpu_type}))
    what = (
        f"GPUs of type {types}, which the catalogue lacks" if types else "GPUs whose type Slurm does not name"
    )
    return UserError(
        f"Partition {groups[0].partition.name} has {what}. Name the card with `submit --hardware a100-80gb`, "
        "or give --hardware the file that `shardrun hardware --out FILE` writes on one of its nodes."
    )


def partition_hardware(name: str | None) -> Hardware:
    """Return the profile of the largest allocation that a job can get from the node group with the most GPUs."""
    *with_gpus, plain = node_groups(read_partition(name))
    known = [group for group in with_gpus if group.device]
    if with_gpus and not known:
        raise unknown_gpus(with_gpus)
    group = max(known, key=lambda group: len(group.nodes) * group.most_gpus_per_node, default=plain)
    return group.hardware(group.most_nodes, group.most_gpus_per_node)
