"""`shardrun train` inside `salloc` or a user's own batch script: it uses that allocation's nodes."""

import sys
from contextlib import suppress

from shardrun.launcher.hardware.detection import detect_hardware
from shardrun.launcher.hardware.profile import Hardware, on_nodes
from shardrun.launcher.run_files import launch_command
from shardrun.slurm.allocation import Allocation, current_allocation
from shardrun.slurm.commands import output
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.config.run_folder import RunFolder

_PRINT_PROFILE = "from shardrun.launcher.hardware import detect_hardware as d; print(d().model_dump_json())"


def allocation_to_use() -> Allocation | None:
    """None where the ranks can simply start on this machine."""
    allocation = current_allocation()
    if allocation and allocation.copies > 1:
        raise UserError(
            f"srun started {allocation.copies} copies of this command. "
            "Run `shardrun train` once, without srun: it starts the ranks on all nodes by itself."
        )
    return allocation if allocation and allocation.needs_srun else None


def hardware_at_hand(allocation: Allocation | None) -> Hardware:
    if allocation is None:
        return detect_hardware()
    if allocation.on_a_node:
        return on_nodes(detect_hardware(), allocation.nodes)
    printed = output(*allocation.srun(nodes=1), sys.executable, "-c", _PRINT_PROFILE)
    for line in printed.splitlines():
        with suppress(ValueError):  # A site's prolog may print too.
            return on_nodes(Hardware.model_validate_json(line), allocation.nodes)
    raise UserError(f"The allocation's first node did not describe its hardware. It said: {printed[-500:]}")


def command_for(run: RunFolder, plan: Plan, allocation: Allocation | None) -> list[str]:
    if allocation is None:
        return launch_command(run, plan)
    step = [sys.executable, "-m", "shardrun.launcher.slurm_steps", "ranks", str(run.path)]
    return [*allocation.srun(), *step, allocation.main_address(), str(allocation.port)]
