"""Forms the process group or, if that is impossible, gives every rank the same error.

Collectives get a timeout of a day, since the watchdog detects hangs. The watchdog needs the group, so
everything that can fail before the group exists is tried here under a short timeout:

1. Each rank writes its device and the main node's address, as it resolves it, to the rendezvous store.
2. Rank 0 reads them all and writes one verdict, so that every rank stops with the same message.
3. Between nodes, gloo's connections are tried once.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardrun.trainer.distributed.device_check import FoundDevice, first_problem
from shardrun.trainer.distributed.network import interface_to, is_loopback, resolved
from shardrun.trainer.util.errors import UserError, first_line

COLLECTIVE_TIMEOUT = timedelta(days=1)
_PARTING_TIMEOUT = timedelta(seconds=10)


def _verdict(store: dist.Store, world_size: int, timeout: timedelta) -> tuple[str | None, str | None]:
    """Reads every rank's report on rank 0. Returns why the run cannot start, or None, and the main address."""
    keys = [f"rank/{rank}" for rank in range(world_size)]
    with suppress(dist.DistError):
        store.wait(keys, timeout)
    if not store.check(keys):
        missing = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
        return (
            f"Rank {', '.join(missing[:8])}{' and more' if len(missing) > 8 else ''} did not start within "
            f"{timeout.total_seconds():.0f} s. See the node's log; if it is only slow, raise execution.hang_timeout."
        ), None
    reports = [json.loads(text) for text in store.multi_get(keys)]
    # The main node may resolve its own name to loopback. The others know its real address.
    addresses = sorted((address for _, address in reports if address), key=is_loopback)
    return first_problem([FoundDevice(*device) for device, _ in reports]), next(iter(addresses), None)


def _agree(
    store: dist.Store, rank: int, world_size: int, device: FoundDevice, timeout: timedelta
) -> str | None:
    """Exchanges reports through the store. Returns the main node's address, or raises the same error on every rank."""
    store.set(f"rank/{rank}", json.dumps([device, resolved(os.environ["MASTER_ADDR"])]))
    if rank == 0:
        store.set("verdict", json.dumps(_verdict(store, world_size, timeout)))
    store.wait(["verdict"], 2 * timeout)
    problem, main_address = json.loads(store.get("verdict"))
    if problem:
        # The store dies with the main node's ranks, so they wait until all ranks have read the verdict.
        with suppress(dist.DistError):
            if store.add("read", 1) == world_size:
                store.set("all read", "")
            store.wait(["all read"], min(timeout, _PARTING_TIMEOUT))
        raise UserError(problem)
    return main_address


def _try_gloo(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> None:
    try:
        group: Any = dist.ProcessGroupGloo(store, rank, world_size, timeout)
        group.barrier().wait()
    except RuntimeError as error:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "its default interface")
        raise UserError(
            f"Rank {rank} on {socket.gethostname()} cannot reach the other nodes over {interface} "
            f"({first_line(error)}). Set GLOO_SOCKET_IFNAME to an interface that all nodes share."
        ) from None


def join_ranks(device: FoundDevice, seconds: float) -> dist.Store:
    """Starts torch's default process group, and returns the ranks' store. Each waits about `seconds` for the others."""
    timeout = timedelta(seconds=seconds)
    try:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
        ours = dist.PrefixStore(f"shardrun/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        main_address = _agree(ours, rank, world_size, device, timeout)
    except dist.DistError as error:
        raise UserError(
            device.problem
            or f"The ranks did not meet at {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']} "
            f"({first_line(error)}). Check that every node has started, and can reach that address."
        ) from None
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < world_size:
        if interface := interface_to(main_address, os.environ.get("NCCL_SOCKET_IFNAME")):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        _try_gloo(dist.PrefixStore("trial", ours), rank, world_size, timeout)
    elif sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # NCCL connects at its first collective, through the store, when rank 0 may still be loading the model.
    store.set_timeout(COLLECTIVE_TIMEOUT)
    dist.init_process_group(
        "nccl" if device.kind == "cuda" else "gloo",
        timeout=COLLECTIVE_TIMEOUT,
        store=dist.PrefixStore("group", ours),
        rank=rank,
        world_size=world_size,
    )
    return ours


def lengthen_timeouts() -> None:
    """Gives every process group the `COLLECTIVE_TIMEOUT`. Call it after a library has made groups of its own.

    A new group does not inherit the default group's timeout, and NCCL would abort it after ten minutes.
    """
    for group, (backend, _) in dist.distributed_c10d._world.pg_map.items():
        if backend in ("nccl", "gloo"):
            dist.distributed_c10d._set_pg_timeout(COLLECTIVE_TIMEOUT, group)
