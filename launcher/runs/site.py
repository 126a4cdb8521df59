"""Where `shardrun train` starts its ranks."""

import sys

from shardrun.launcher.hardware.detection import detect_hardware
from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.runs.generated_files import launch_command
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError


class Site:
    """This machine. `cluster.allocation` has the subclass for the nodes of a Slurm allocation."""

    def detect(self) -> Hardware:
        return detect_hardware()

    def command(self, run: RunFolder, plan: Plan) -> list[str]:
        """Return the command that starts all ranks. A single rank skips `accelerate launch` and its imports."""
        if plan.traits.one_process:
            return [sys.executable, "-m", "shardrun.trainer", str(run.job_file)]
        return launch_command(run, plan)

    def hardware(self) -> Hardware:
        """Return the hardware to train on. Raises `UserError` for GPUs that torch cannot use."""
        hardware = self.detect()
        if hardware.kind == "cuda" and hardware.gpu_problem:
            raise UserError(
                f"{hardware.name} cannot be used. {hardware.gpu_problem} "
                "To train on the CPU, set CUDA_VISIBLE_DEVICES=-1."
            )
        return hardware
