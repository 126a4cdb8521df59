"""Tests an all-reduce on this machine or its Slurm allocation. Run as a module, it starts one node's ranks."""

import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from shardrun.slurm.allocation import current_allocation

_TIMEOUT_SECONDS = 180
_ROUNDS = 5


class AllReduceFailed(Exception):
    """The test all-reduce crashed, timed out or gave a wrong sum."""


class Bandwidth(NamedTuple):
    """The result of a test all-reduce."""

    ranks: int
    nodes: int
    backend: str
    gb_per_s: float
    """Bus bandwidth, as NCCL's own tests define it."""


def _command(processes: int, folder: Path) -> tuple[list[str], dict[str, str]]:
    program = [sys.executable, "-m", __name__]
    allocation = current_allocation()
    if allocation and allocation.needs_srun:
        init_method = f"tcp://{allocation.main_address()}:{allocation.port}"
        command = [*allocation.srun(), *program, init_method, str(processes), str(allocation.nodes)]
        return command, dict(os.environ)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return [*program, f"file://{folder}/meeting", str(processes), "1"], environment


def measure_all_reduce(processes_per_node: int) -> Bandwidth:
    """Check and time an all-reduce in subprocesses. Raises `AllReduceFailed` if it does not work."""
    with tempfile.TemporaryDirectory() as folder:
        command, environment = _command(processes_per_node, Path(folder))
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, env=environment, timeout=2 * _TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise AllReduceFailed(f"the ranks did not finish in {2 * _TIMEOUT_SECONDS} s") from None
    reports = [line for line in done.stdout.splitlines() if line.startswith("[")]
    if done.returncode or not reports:
        lines = [line for line in done.stderr.splitlines() if line.strip() and not line.startswith("srun:")]
        raise AllReduceFailed(lines[-1] if lines else f"the ranks ended with status {done.returncode}")
    return Bandwidth(*json.loads(reports[-1]))


def _run_rank(index: int, init_method: str, processes: int, nodes: int) -> None:
    import torch
    from torch import distributed

    rank = index + processes * (int(os.environ["SLURM_NODEID"]) if nodes > 1 else 0)
    ranks, on_gpu = processes * nodes, torch.cuda.is_available()
    device, backend = (torch.device("cuda", index), "nccl") if on_gpu else (torch.device("cpu"), "gloo")
    if on_gpu:
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=_TIMEOUT_SECONDS)
    distributed.init_process_group(backend, init_method, timeout, world_size=ranks, rank=rank)
    values = torch.full((2**26 if on_gpu else 2**22,), rank + 1.0, device=device)
    distributed.all_reduce(values)
    if not bool((values == ranks * (ranks + 1) / 2).all()):
        raise RuntimeError(f"the all-reduce gave a wrong sum on rank {rank}")
    start = time.perf_counter()
    for _ in range(_ROUNDS):
        distributed.all_reduce(values)
    values[0].item()  # Waits for the device.
    sent = _ROUNDS * values.nbytes * 2 * (ranks - 1) / ranks
    if rank == 0:
        gb_per_s = sent / (time.perf_counter() - start) / 1e9
        print(json.dumps(Bandwidth(ranks, nodes, backend, gb_per_s)), flush=True)
    distributed.destroy_process_group()


def _run_node(init_method: str, processes: int, nodes: int) -> None:
    from torch import multiprocessing

    # Forking is safe before CUDA starts, and spares each rank the import of torch.
    method = "fork" if sys.platform == "linux" else "spawn"
    multiprocessing.start_processes(
        _run_rank, (init_method, processes, nodes), processes, start_method=method
    )


if __name__ == "__main__":
    _run_node(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
