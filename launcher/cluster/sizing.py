"""How much of a partition to ask for: which nodes, how many, and how many GPUs on each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardrun.launcher.hardware.partition import NodeGroup, node_groups, unknown_gpus
from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.planning.search import make_plan
from shardrun.slurm.partitions import Partition
from shardrun.slurm.quantities import parse_memory_mib
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.planning.device import Host, card_of
from shardrun.trainer.planning.workload import Workload
from shardrun.trainer.util.errors import UserError

# More GPUs are worth their wait in the queue only while each one still does most of a GPU's work.
_LEAST_EFFICIENCY = 0.8


@dataclass(frozen=True)
class ResourceRequest:
    """One candidate allocation: a kind of node, how many nodes and GPUs, and the hardware that this gives."""

    group: NodeGroup
    nodes: int
    gpus_per_node: int
    hardware: Hardware

    @property
    def size(self) -> int:
        """The number of devices, where a node without GPUs counts as one."""
        return self.nodes * max(self.gpus_per_node, 1)


def _number(job: Job, option: str) -> int | None:
    """Return the number that ends a `slurm.sbatch` option's value: 4 for `gpu:a100:4`, 2 for `1-2`."""
    value = job.slurm.sbatch.get(option)
    if value is None:
        return None
    match = re.search(r"(?:^|[:-])([1-9]\d*)$", str(value))
    if match is None:
        raise UserError(f"slurm.sbatch.{option} should end in a number above zero, not {value!r}.")
    return int(match[1])


def _agreed(what: str, values: dict[str, int | str | None]) -> int | None:
    """Return the number that several keys give, None if none gives one, or raise `UserError` if they differ."""
    given = {key: value for key, value in values.items() if isinstance(value, int)}
    if len(set(given.values())) > 1:
        raise UserError(f"{' and '.join(given)} give different numbers of {what}. Remove one of them.")
    return next(iter(given.values()), None)


def _host(job: Job, group: NodeGroup, gpus: int) -> Host:
    share, options = group.share(gpus), job.slurm.sbatch
    cores = _number(job, "cpus-per-task") or (_number(job, "cpus-per-gpu") or 0) * gpus or share.cores
    for option, times in {"mem": 1, "mem-per-cpu": cores, "mem-per-gpu": gpus}.items():
        if option in options:
            try:
                mib = parse_memory_mib(str(options[option])) * times
            except ValueError as error:
                raise UserError(f"slurm.sbatch.{option}: {error}.") from None
            return Host(cores=cores, memory=mib * 2**20 or group.share(0).memory)
    return Host(cores=cores, memory=share.memory)


def _groups(job: Job, partition: Partition, named: Hardware | None) -> list[NodeGroup]:
    *with_gpus, plain = node_groups(partition, job.slurm.constraint)
    if job.slurm.gpus == 0 or (named.kind == "cpu" if named else not with_gpus and not job.slurm.gpus):
        return [plain]
    if not with_gpus:
        raise UserError(f"Partition {partition.name} has no GPUs. Set slurm.partition to one that has.")
    if typed := re.search(r"gpu:([^:,]+):\d", str(job.slurm.sbatch.get("gres", ""))):
        with_gpus = [group for group in with_gpus if group.gpu_type == typed[1]] or with_gpus
    if named:
        card = card_of(named.devices[0])
        same = [group for group in with_gpus if group.device and card_of(group.device) == card]
        unknown = [group for group in with_gpus if group.device is None]
        device = named.devices[0].model_copy(update={"free_memory": None})
        return [replace(group, device=device) for group in same or unknown or with_gpus]
    if not any(group.device for group in with_gpus):
        raise unknown_gpus(with_gpus)
    return [group for group in with_gpus if group.device]


def _steps_up_to(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def _sizes(job: Job, group: NodeGroup, named: Hardware | None) -> Iterator[tuple[int, int]]:
    execution, most = job.execution, group.most_gpus_per_node
    nodes = _agreed(
        "nodes", {"execution.nodes": execution.nodes, "slurm.sbatch.nodes": _number(job, "nodes")}
    )
    all_nodes = range(group.partition.min_nodes, group.most_nodes + 1)
    if group.gpu_type is None:
        yield from ((count, 0) for count in all_nodes if nodes in (None, count))
        return
    asked = {f"slurm.sbatch.{option}": _number(job, option) for option in ("gres", "gpus-per-node")}
    each = _agreed("GPUs", {"execution.processes_per_node": execution.processes_per_node, **asked})
    total = job.slurm.gpus
    if named and not (nodes or each or total) and named.nodes * len(named.devices) > 1:
        nodes, each = named.nodes, len(named.devices)
    for count in (count for count in all_nodes if nodes in (None, count)):
        if total:
            if total % count == 0 and total // count <= most and each in (None, total // count):
                yield count, total // count
                return
        elif each:
            if each <= most:
                yield count, each
        else:
            yield from ((count, gpus) for gpus in (_steps_up_to(most) if count == 1 else [most]))


def possible_requests(
    job: Job, partition: Partition, named: Hardware | None = None
) -> list[list[ResourceRequest]]:
    """List, for each kind of node, the requests that the job's keys allow, smallest first. Needs no model.

    `named` is the hardware given with --hardware. Raises `UserError` if the partition can meet no request.
    """
    groups, found = _groups(job, partition, named), []
    for group in groups:
        sizes = [size for size in _sizes(job, group, named) if size[0] <= 8 or size[0] % 4 == 0]
        sizes = sizes or list(_sizes(job, group, named))
        hardware = (group.hardware(nodes, gpus, _host(job, group, gpus)) for nodes, gpus in sizes)
        found.append(
            [ResourceRequest(group, *size, each) for size, each in zip(sizes, hardware, strict=True)]
        )
    if not any(found):
        has = " and ".join(
            f"{group.most_nodes} node{'s' if group.most_nodes > 1 else ''}"
            + (f" of {group.most_gpus_per_node} GPUs" if group.gpus_per_node else "")
            for group in groups
        )
        least = f" (and at least {partition.min_nodes} nodes)" if partition.min_nodes > 1 else ""
        raise UserError(
            f"This job could never start: partition {partition.name} gives a job at most {has}{least}, with "
            "equally many GPUs on each node. Change slurm.gpus, execution.nodes or execution.processes_per_node."
        )
    return [requests for requests in found if requests]


def _best_of_kind(
    workload: Workload, requests: list[ResourceRequest], limit: int | None
) -> tuple[ResourceRequest, Plan]:
    """Pick the fewest devices that fit without offload, and return that request with its plan.

    While the run would outlast `limit`, the GPUs double, up to one node, if that is at least 1.6 times as fast.
    """
    best = offloading = None
    for request in requests:
        if best and (request.nodes > 1 or not limit or (best[1].rough_seconds or 0) <= limit):
            break
        try:
            plan = make_plan(workload, request.hardware)
        except UserError:
            if request is requests[0]:
                raise
            break  # The job's pins rule out more devices.
        last = (request, plan)
        if best:
            speedup = (best[1].rough_seconds or 0) / (plan.rough_seconds or float("inf"))
            if speedup < _LEAST_EFFICIENCY * request.size / best[0].size:
                break
        if plan.fits and (plan.offload == "none" or workload.job.execution.offload != "auto"):
            best = last
        elif plan.fits:
            offloading = offloading or last
    return best or offloading or last


def choose_request(
    workload: Workload, kinds: list[list[ResourceRequest]], limit: int | None
) -> tuple[ResourceRequest, Plan]:
    """Return the cheapest request that fits, with its plan. If none fits, return the one that comes closest."""
    options, refusals = [], []
    for requests in kinds:
        try:
            options.append(_best_of_kind(workload, requests, limit))
        except UserError as error:
            refusals.append(error)
    if not options:
        raise refusals[0]

    def rank(option: tuple[ResourceRequest, Plan]) -> tuple[bool, bool, float]:
        request, plan = option
        cost = (request.hardware.cost or request.size) * (plan.rough_step_seconds or 1)
        return (
            not plan.fits,
            plan.offload != "none",
            cost if plan.fits else plan.memory.peak / plan.memory.capacity,
        )

    return min(options, key=rank)
