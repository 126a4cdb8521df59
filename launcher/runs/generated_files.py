"""The files that start a run, and the command that uses them."""

import shutil
import socket
import sys
from pathlib import Path
from typing import Any

from shardrun.ds_configs import preset
from shardrun.trainer.config.deepspeed_file import completed_config
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Layout, Plan
from shardrun.trainer.run.files import write_text
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.yaml_text import dump_yaml, read_mapping

_LOOPBACK = "127.0.0.1"
_MULTI_NODE_PORT = 29500


def accelerate_config(
    plan: Layout, precision: str, deepspeed_file: Path, main_address: str, port: int
) -> dict[str, Any]:
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        # CPU ranks too: with MULTI_CPU, Accelerate would start one job for each.
        "distributed_type": "MULTI_GPU" if plan.world_size > 1 else "NO",
        "mixed_precision": precision.replace("fp32", "no"),
        "num_machines": plan.nodes,
        "num_processes": plan.world_size,
        "machine_rank": 0,
        "main_process_ip": main_address,
        "main_process_port": port,
        "rdzv_backend": "static",
        "same_network": True,
        "use_cpu": False,
    }
    if plan.traits.library == "fsdp":
        config["distributed_type"] = "FSDP"
        config["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": True,
            "fsdp_offload_params": plan.offload != "none",
        }
    elif plan.traits.deepspeed:
        config["distributed_type"] = "DEEPSPEED"
        del config["mixed_precision"]  # Accelerate wants it in DeepSpeed's file alone.
        config["deepspeed_config"] = {
            "deepspeed_config_file": str(deepspeed_file),
            "deepspeed_multinode_launcher": "standard",
            "zero3_init_flag": False,
        }
    return config


def deepspeed_config(job: Job, plan: Plan) -> dict[str, Any]:
    """Return the contents of `deepspeed.json`: the user's file or the backend's preset, filled in."""
    own = job.execution.deepspeed_config
    return completed_config(read_mapping(Path(own)) if own else preset(plan.backend, plan.offload), job, plan)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return probe.getsockname()[1]


def write_run_files(run: RunFolder, job: Job, plan: Plan, main_address: str | None = None) -> None:
    """Write job.yaml, plan.json, accelerate.yaml and, for a ZeRO backend, deepspeed.json."""
    run.write_job(job)
    run.write_plan(plan)
    port = free_port() if plan.nodes == 1 else _MULTI_NODE_PORT
    config = accelerate_config(plan, plan.precision, run.deepspeed_file, main_address or _LOOPBACK, port)
    run.write_text(run.accelerate_file.name, dump_yaml(config))
    if plan.traits.deepspeed:
        run.write_json(run.deepspeed_file.name, deepspeed_config(job, plan))
    else:
        run.remove(run.deepspeed_file.name)


def write_accelerate_file(folder: Path, processes: int) -> Path:
    """Write an Accelerate config that only starts ranks on this machine, and return its path.

    The ranks choose their precision and sharding themselves.
    """
    run, layout = RunFolder(folder), Layout(backend="ddp", processes_per_node=processes)
    config = accelerate_config(layout, "fp32", run.deepspeed_file, _LOOPBACK, free_port())
    write_text(run.accelerate_file, dump_yaml(config))
    return run.accelerate_file


def accelerate_program() -> list[str]:
    """Return the command for this Python's `accelerate`, as the bare name if the shell would find the same one."""
    beside = Path(sys.executable).with_name("accelerate")
    if not beside.exists():
        return [sys.executable, "-m", "accelerate.commands.accelerate_cli"]
    return ["accelerate" if shutil.which("accelerate") == str(beside) else str(beside)]


def launch_command(
    run: RunFolder,
    plan: Plan,
    machine_rank: int | str | None = None,
    main_address: str | None = None,
    port: int | str | None = None,
) -> list[str]:
    """Return the `accelerate launch` command that starts one node's ranks. The options override the config's."""
    command = [*accelerate_program(), "launch", "--config_file", str(run.accelerate_file)]
    options = {"--machine_rank": machine_rank, "--main_process_ip": main_address, "--main_process_port": port}
    for flag, value in options.items():
        if value is not None:
            command += [flag, str(value)]
    return [*command, "-m", "shardrun.trainer", str(run.job_file)]
