"""The Slurm allocation that this process is in, if any."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from shardrun.slurm.commands import output

# The rendezvous ports, which lie below the kernel's ephemeral range.
FIRST_PORT, PORTS = 20000, 10000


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
        """Return an `srun` prefix that runs one task on each of the first `nodes` nodes, by default on all.

        Each task gets all the cores that the job has on a node.
        """
        count = nodes or self.nodes
        return [
            "srun",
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


def current_allocation(environ: Mapping[str, str] = os.environ) -> Allocation | None:
    """Read the allocation from Slurm's environment variables. Returns None outside a job."""
    if not environ.get("SLURM_JOB_ID") or "SLURM_JOB_NODELIST" not in environ:
        return None
    # Such as `72(x2),36`.
    cores = re.sub(r"\(x\d+\)", "", environ.get("SLURM_JOB_CPUS_PER_NODE", "1")).split(",")
    return Allocation(
        job_id=environ["SLURM_JOB_ID"],
        nodes=int(environ.get("SLURM_JOB_NUM_NODES", "1")),
        node_list=environ["SLURM_JOB_NODELIST"],
        cores_per_node=min(int(count) for count in cores),
        on_a_node="SLURMD_NODENAME" in environ,
        copies=int(environ.get("SLURM_STEP_NUM_TASKS", "1")),
    )
