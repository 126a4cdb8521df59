"""Process-wide settings for speed."""

import os

import psutil
import torch

from shardrun.trainer.config.plan import Plan
from shardrun.trainer.fit.host import local_host
from shardrun.trainer.ranks import Ranks


def _threads_were_asked_for() -> bool:
    """`accelerate launch` always sets the variable, to 1. What its own process was given is the user's."""
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return "OMP_NUM_THREADS" in os.environ
    try:
        return (
            os.environ.get("OMP_NUM_THREADS", "1") != "1"
            or "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ()
        )
    except psutil.Error:
        return False


def use_cores(ranks: Ranks) -> None:
    if not _threads_were_asked_for():
        cores = local_host().cores
        physical = psutil.cpu_count(logical=False) or cores
        torch.set_num_threads(max(1, min(cores, max(physical, 2)) // ranks.local_world_size))


def use_device(ranks: Ranks, plan: Plan) -> None:
    if ranks.device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = plan.tf32
        torch.backends.cudnn.allow_tf32 = plan.tf32
        torch.backends.cudnn.benchmark = True
