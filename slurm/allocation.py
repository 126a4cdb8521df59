"""The Slurm allocation that this process is in, if any."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from shardrun.slurm.commands import output

# Below the ports that the kernel hands out by itself.
FIRST_PORT, PORTS = 20000, 10000


@dataclass(frozen=True)
class Allocation:
    job_id: str
    nodes: int
    node_list: str
    cores_per_node: int
    on_a_node: bool
    """False in the shell that `salloc` leaves on a login node."""
    copies: int = 1
    """How many tasks of an `srun` run this same command."""

    @property
    def needs_srun(self) -> bool:
        return self.nodes > 1 or not self.on_a_node

    @property
    def port(self) -> int:
        return FIRST_PORT + int(self.job_id) % PORTS

    def main_address(self) -> str:
        """A node's name need not resolve."""
        first = output("scontrol", "show", "hostnames", self.node_list).split()[0]
        return output("sinfo", "--all", "--noheader", "--Node", f"--nodes={first}", "-o", "%o").split()[0]

    def srun(self, nodes: int | None = None) -> list[str]:
        """Runs one task on each of the first nodes, with all of that node's share."""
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
