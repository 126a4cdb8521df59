"""The Slurm allocation that this process is in, if any."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from shardrun.slurm.commands import output

# The rendezvous ports, which lie below the kernel's ephemeral range.
FIRST_PORT, PORTS = 20000, 10000
# `srun` takes these from the job as if they were its own options.
_GPUS_BY_TASK = (
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
)


@dataclass(frozen=True)
class Allocation:
    """The nodes that Slurm has granted to a job, as its environment variables describe them."""

    job_id: str
    nodes: int
    node_list: str
    cores_per_node: int
    on_a_node: bool
    """Whether this process runs on one of the nodes. False in the shell that `salloc` leaves on a login node."""
    copies: int = 1
    """How many tasks of an `srun` run this same command."""
    gpus_per_node: int | None = None
    """The GPUs on each node, if the job asked for GPUs per task. Without it, a one-task step would get too few."""

    @property
    def needs_srun(self) -> bool:
        return self.nodes > 1 or not self.on_a_node

    @property
    def port(self) -> int:
        """The rendezvous port. It follows from the job id, so that jobs which share a node seldom collide."""
        return FIRST_PORT + int(self.job_id) % PORTS

    def main_address(self) -> str:
        """Ask Slurm for the first node's address, since the node's name may not resolve."""
        first = output("scontrol", "show", "hostnames", self.node_list).split()[0]
        return output("sinfo", "--all", "--noheader", "--Node", f"--nodes={first}", "-o", "%o").split()[0]

    def srun(self, nodes: int | None = None) -> list[str]:
        """Returns an `srun` prefix for one task, with all cores and GPUs, on each of the first `nodes` nodes, or on
        all.
        """
        count, program = nodes or self.nodes, ["srun"]
        if self.gpus_per_node:
            unset = [word for name in _GPUS_BY_TASK for word in ("-u", name)]
            program = ["env", *unset, "srun", f"--gres=gpu:{self.gpus_per_node}"]
        return [
            *program,
            f"--nodes={count}",
            f"--ntasks={count}",
            "--ntasks-per-node=1",
            f"--cpus-per-task={self.cores_per_node}",
            *(["--relative=0"] if count < self.nodes else []),
            "--overlap",
            "--export=ALL",
            "--kill-on-bad-exit=1",
            "--wait=0",
        ]


def _least(counts: str) -> int:
    """Returns the smallest number in one of Slurm's per-node lists, such as `72(x2),36`."""
    return min(int(count) for count in re.sub(r"\(x\d+\)", "", counts).split(","))


def _gpus_of_tasks(environ: Mapping[str, str]) -> int | None:
    """The GPUs that a node's tasks have together, if the job ties its GPUs to its tasks."""
    tasks = _least(environ.get("SLURM_TASKS_PER_NODE", "1"))
    asked = f"gpu:{environ.get('SLURM_GPUS_PER_TASK', '')},{environ.get('SLURM_TRES_PER_TASK', '')}"
    if each := re.search(r"gpu(?::[^,:=]+)?[:=](\d+)(?:,|$)", asked):
        return tasks * int(each[1])
    if sharing := environ.get("SLURM_NTASKS_PER_GPU"):
        return max(1, tasks // int(sharing))
    return None


def current_allocation(environ: Mapping[str, str] = os.environ) -> Allocation | None:
    """Read the allocation from Slurm's environment variables. Returns None outside a job."""
    if not environ.get("SLURM_JOB_ID") or "SLURM_JOB_NODELIST" not in environ:
        return None
    return Allocation(
        job_id=environ["SLURM_JOB_ID"],
        nodes=int(environ.get("SLURM_JOB_NUM_NODES", "1")),
        node_list=environ["SLURM_JOB_NODELIST"],
        cores_per_node=_least(environ.get("SLURM_JOB_CPUS_PER_NODE", "1")),
        on_a_node="SLURMD_NODENAME" in environ,
        copies=int(environ.get("SLURM_STEP_NUM_TASKS", "1")),
        gpus_per_node=_gpus_of_tasks(environ),
    )
