"""Ranks that stall while the watchdog looks on. Each is a `before` of `runs.start`, or its action."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from shardrun.trainer.distributed import watchdog
from support.ranks import faults


def at_the_third_pass(action):
    passes = [0]

    def count(module, _):
        # Rank 0 also runs the model to plan its memory, with weights that are one broadcast zero.
        if isinstance(module, torch.nn.Embedding) and module.training and module.weight.is_contiguous():
            passes[0] += 1
            if passes[0] == 3:
                action()

    torch.nn.modules.module.register_module_forward_pre_hook(count)


def queue_a_collective_and_wait_elsewhere():
    """As on a GPU, where the call returns at once and the rank waits in its next `.cpu()`."""
    if os.environ["RANK"] == "0":
        dist.all_reduce(torch.ones(1), async_op=True)
        faults.sleep_for_ever()

    def hang_in_the_next_layer(module, _):
        if type(module).__name__ == "LlamaMLP":
            faults.sleep_for_ever()

    time.sleep(1)  # Rank 1 beats once more after this, so rank 0 reaches the timeout first.
    torch.nn.modules.module.register_module_forward_pre_hook(hang_in_the_next_layer)


def as_its_own_node(folder):
    """The ranks cannot see each other's processes. Rank 0 is busy for good, and rank 1 fails after a while."""
    rank = os.environ["RANK"]
    os.environ.update(LOCAL_WORLD_SIZE="1", LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")

    def has_failed(_):
        Path(folder, f"looked-{rank}").touch()
        return False

    def fail_later():
        time.sleep(2.5)
        raise ValueError("the node is on fire")

    pytest.MonkeyPatch().setattr(watchdog, "has_failed", has_failed)
    pytest.MonkeyPatch().setattr(watchdog.socket, "gethostname", lambda: f"node-{rank}")
    at_the_third_pass(faults.sleep_for_ever if rank == "0" else fail_later)
