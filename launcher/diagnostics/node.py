"""The process that starts one node's ranks for each of the short runs of `doctor --train`.

Importing the libraries takes far longer than a tiny run. So one process on each node imports them once, and forks the
ranks of each `RankLaunch` that it reads, with the variables that `accelerate launch` would give them.
"""

import gc
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from shardrun.launcher.cluster.kernel_caches import kernel_caches
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.run.failure import Failure, has_failed, report_failure
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.library_defaults import exit_quickly, set_library_defaults

DONE = "shardrun-node-done"
"""The line that a node prints when its ranks have ended."""

_SECONDS_TO_LEAVE = 5
_PRELOADED = (
    "shardrun.trainer.engine.rank shardrun.trainer.tasks.causal_lm transformers.models.auto.tokenization_auto",
    "transformers.models.qwen2.modeling_qwen2 transformers.models.gemma2.modeling_gemma2",
    "shardrun.trainer.model.adapters.lora shardrun.trainer.backends.fsdp",
    "peft.tuners.lora.bnb",
    "shardrun.trainer.backends.zero",
)
_PROCESSES = (
    multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
)


class RankLaunch(NamedTuple):
    """A request to run the ranks of a run folder whose job and plan are written."""

    folder: str
    address: str
    port: int
    """The ranks rendezvous at `address` and this port."""
    seconds: float
    """The time after which the ranks are killed."""
    stop_at_step: int | None


def rank_variables(start: RankLaunch, plan: Plan, node: int, local_rank: int) -> dict[str, str]:
    """Return the environment variables that `accelerate launch` would give this rank."""
    variables: dict[str, object] = {"ACCELERATE_MIXED_PRECISION": plan.precision.replace("fp32", "no")}
    if not plan.traits.one_process:
        variables |= {"MASTER_ADDR": start.address, "MASTER_PORT": start.port}
        variables |= {"RANK": node * plan.processes_per_node + local_rank, "WORLD_SIZE": plan.world_size}
        variables |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": plan.processes_per_node}
    if plan.traits.library == "fsdp":
        offloads = str(plan.offload != "none").lower()
        variables |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": 2, "FSDP_OFFLOAD_PARAMS": offloads}
    elif plan.traits.deepspeed:
        file = RunFolder(Path(start.folder)).deepspeed_file
        variables |= {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": file}
    return {name: str(value) for name, value in variables.items()}


def _rank(start: RankLaunch, variables: dict[str, str]) -> None:
    from shardrun.trainer.__main__ import main

    run = RunFolder(Path(start.folder))
    with (run.logs / "launch.log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(variables)
    stop = ["--stop-at-step", str(start.stop_at_step)] if start.stop_at_step else []
    sys.argv = ["shardrun.trainer", str(run.job_file), *stop]
    status = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # A forked process would wait for the libraries' threads.


def _run_ranks(start: RankLaunch, node: int) -> None:
    run = RunFolder(Path(start.folder))
    plan = run.read_plan()
    if plan is None:
        sys.exit(f"Node {node} cannot read {run.plan_file}. Run this in a folder that all nodes share.")
    ranks = [
        _PROCESSES.Process(target=_rank, args=(start, rank_variables(start, plan, node, index)))
        for index in range(plan.processes_per_node if node < plan.nodes else 0)
    ]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + start.seconds
    while (alive := [rank for rank in ranks if rank.is_alive()]) and time.monotonic() < deadline:
        wait([rank.sentinel for rank in alive], timeout=1)
        if any(rank.exitcode for rank in ranks) or has_failed(run):
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_LEAVE)
    if statuses := [rank.exitcode for rank in ranks if rank.exitcode]:
        report_failure(run, Failure(kind="error", message=f"A rank ended with status {statuses[0]}."))
    elif alive:
        report_failure(run, Failure(kind="error", message=f"The ranks did not end in {start.seconds:g} s."))
    for rank in alive:
        rank.kill()
        rank.join()


def _succeeds_in_a_fork(action: Callable[[], object]) -> bool:
    if (pid := os.fork()) == 0:
        status = 1
        try:
            status = int(action() is False)
        finally:
            os._exit(status)
    return os.waitpid(pid, 0)[1] == 0


def preload(modules: list[str], use_device: Callable[[], object] | None) -> None:
    """Import the modules into this process, unless that would make `use_device` fail in a later fork.

    That happens with a library that starts CUDA as it is imported. Each rank then imports it for itself.
    """

    def load() -> bool:
        for module in modules:
            import_module(module)
        return True

    if use_device is None or _succeeds_in_a_fork(lambda: load() and _succeeds_in_a_fork(use_device)):
        try:
            load()
        except Exception as error:  # A broken library can raise anything. Only ranks that need it fail.
            print(f"warning: A library failed to import: {type(error).__name__}: {error}", file=sys.stderr)


def _start_cuda() -> None:
    import torch

    torch.cuda.init()


def main(device_kind: str, under_srun: bool) -> None:
    """Preload the libraries, then run the ranks of each `RankLaunch` on stdin, and print `DONE` after each."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # DeepSpeed logs to standard output.
    if under_srun:
        os.environ.update(kernel_caches() | dict(os.environ))
    set_library_defaults()
    exit_quickly()
    if _PROCESSES.get_start_method() == "fork":
        gc.disable()
        import_module("torch")
        # Makes torch.cuda.is_available() ask NVML, which leaves CUDA unstarted.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        for modules in _PRELOADED:
            preload(modules.split(), _start_cuda if device_kind == "cuda" else None)
        del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
        gc.freeze()
        gc.enable()
    for line in sys.stdin:
        _run_ranks(RankLaunch(*json.loads(line)), int(os.environ["SLURM_NODEID"]) if under_srun else 0)
        print(DONE, file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], "srun" in sys.argv[2:])
