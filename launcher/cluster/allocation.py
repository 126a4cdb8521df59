"""Lets `shardrun train` use the nodes of an existing allocation, inside `salloc` or the user's own batch script."""

import sys
from contextlib import suppress
from dataclasses import dataclass

from shardrun.launcher.hardware.detection import detect_hardware
from shardrun.launcher.hardware.profile import Hardware, on_nodes
from shardrun.launcher.runs.site import Site
from shardrun.slurm.allocation import Allocation, current_allocation
from shardrun.slurm.commands import output
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError

_PRINT_PROFILE = "from shardrun.launcher.hardware import detect_hardware as d; print(d().model_dump_json())"


def allocation_to_use() -> Allocation | None:
    """Return the allocation in which `srun` must start the ranks, or None if they can start on this machine."""
    allocation = current_allocation()
    if allocation and allocation.copies > 1:
        raise UserError(
            f"srun started {allocation.copies} copies of this command. "
            "Run `shardrun train` once, without srun: it starts the ranks on all nodes by itself."
        )
    return allocation if allocation and allocation.needs_srun else None


@dataclass(frozen=True)
class AllocatedNodes(Site):
    """The nodes of an allocation, on which `srun` starts the ranks."""

    allocation: Allocation

    def detect(self) -> Hardware:
        nodes = self.allocation.nodes
        if self.allocation.on_a_node:
            return on_nodes(detect_hardware(), nodes)
        printed = output(*self.allocation.srun(nodes=1), sys.executable, "-c", _PRINT_PROFILE)
        for line in printed.splitlines():
            with suppress(ValueError):  # A site's prolog may print too.
                return on_nodes(Hardware.model_validate_json(line), nodes)
        raise UserError(
            f"The allocation's first node did not describe its hardware. It said: {printed[-500:]}"
        )

    def command(self, run: RunFolder, plan: Plan) -> list[str]:
        step = [sys.executable, "-m", "shardrun.launcher.slurm_steps", "ranks", str(run.path)]
        return [*self.allocation.srun(), *step, self.allocation.main_address(), str(self.allocation.port)]


def site_of(allocation: Allocation | None) -> Site:
    return AllocatedNodes(allocation) if allocation else Site()


def current_site(debug: bool) -> Site:
    """Return where `shardrun train` should start its ranks. A debug run always stays in this process."""
    return site_of(None if debug else allocation_to_use())
