"""What sets ranks apart as if on several nodes. Each is a `before` of `runs.start`."""

import ctypes
import os
import time
from pathlib import Path

import pytest


def on_its_node(nodes, *variables):
    """`variables` has a mapping for each rank."""
    rank = int(os.environ["RANK"])
    with Path(f"/proc/{nodes[rank]}/ns/net").open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.pop(name, None)
    os.environ.update(
        {"MASTER_ADDR": "10.1.0.1", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"} | variables[rank]
    )


def impatient(before=None):
    pytest.MonkeyPatch().setattr("shardrun.trainer.engine.rank._LEAST_JOIN_SECONDS", 0, raising=False)
    if before:
        before()


def second_rank_is_stuck():
    if os.environ["RANK"] == "1":
        time.sleep(3600)
