"""Process-wide settings for speed."""

import gc
import os

import psutil
import torch

from shardrun.trainer.config.plan import Plan
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.planning.host import local_host


def _threads_were_asked_for() -> bool:
    """Whether the user set OMP_NUM_THREADS.

    `accelerate launch` sets it to 1 by default, so a 1 counts only if that process was itself given the
    variable.
    """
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
    """Divides the node's cores among its ranks as torch threads, unless the user set OMP_NUM_THREADS."""
    if not _threads_were_asked_for():
        cores = local_host().cores
        physical = psutil.cpu_count(logical=False) or cores
        torch.set_num_threads(max(1, min(cores, max(physical, 2)) // ranks.local_world_size))


def use_device(ranks: Ranks, plan: Plan) -> None:
    """Applies the plan's TF32 setting on a GPU, and turns off cuDNN's attention and autotuning."""
    if ranks.device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = plan.tf32
        torch.backends.cudnn.allow_tf32 = plan.tf32
        # cuDNN plans or tunes anew for each shape, and few micro-batches or generated tokens share one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.backends.cudnn.benchmark = False


def resume_garbage_collection() -> None:
    """Turns the collector back on, if `__main__` turned it off for the imports. It skips what they created."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
