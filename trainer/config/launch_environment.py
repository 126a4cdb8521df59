"""What `accelerate launch` decided, read from the variables that it gives each rank."""

from collections.abc import Mapping
from typing import Any

from shardrun.trainer.config.deepspeed_file import check_agreement, decided_by, launched_config, pinned
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Layout
from shardrun.trainer.util.errors import UserError

LAUNCHER_PID = "SHARDRUN_LAUNCHER_PID"
"""The environment variable that holds the launcher's `host:pid`, so that the ranks can notice its death."""

_ORIGIN = "The Accelerate config"


def _fsdp_decisions(environment: Mapping[str, str]) -> dict[str, tuple[Any, str]]:
    if environment.get("FSDP_VERSION", "1") != "2":
        raise UserError(
            f"{_ORIGIN} asks for FSDP1, and only FSDP2 is supported. Under fsdp_config, set fsdp_version: 2, "
            "replace fsdp_sharding_strategy by fsdp_reshard_after_forward: true, and remove fsdp_backward_prefetch, "
            "fsdp_forward_prefetch, fsdp_sync_module_states and fsdp_use_orig_params."
        )
    offloads = environment.get("FSDP_OFFLOAD_PARAMS", "false").lower()
    return {
        "backend": ("fsdp", "distributed_type: FSDP"),
        "offload": ("all" if offloads == "true" else "none", f"fsdp_offload_params: {offloads}"),
    }


def job_as_launched(job: Job, environment: Mapping[str, str], world_size: int) -> tuple[Job, Layout]:
    """Pin the job's `execution` keys to what `accelerate launch` set up, and return it with the actual layout.

    Raises `UserError` if the job asks for something else.
    """
    if environment.get("ACCELERATE_USE_DEEPSPEED") == "true":
        config = launched_config(environment)
        origin = environment.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", _ORIGIN)
        check_agreement(config, job, origin)
        job = pinned(job, decided_by(config, origin), origin)
    elif environment.get("ACCELERATE_USE_FSDP") == "true":
        job = pinned(job, _fsdp_decisions(environment), _ORIGIN)
    else:
        backend = "ddp" if world_size > 1 else "single"
        if world_size == 1 and job.execution.backend == "ddp":
            job = job.updated({"execution.backend": backend})
        words = f"distributed_type: {'MULTI_GPU' if world_size > 1 else 'NO'}"
        job = pinned(job, {"backend": (backend, words), "offload": ("none", words)}, _ORIGIN)
    # Accelerate says "no" both when asked for fp32 and when not asked at all.
    if (precision := environment.get("ACCELERATE_MIXED_PRECISION", "no")) != "no":
        if precision not in ("bf16", "fp16"):
            raise UserError(f"{_ORIGIN} has mixed_precision: {precision}. Use bf16, fp16 or no.")
        job = pinned(job, {"precision": (precision, f"mixed_precision: {precision}")}, _ORIGIN)
    per_node = int(environment.get("LOCAL_WORLD_SIZE", 1))
    counts = {"processes_per_node": per_node, "nodes": max(1, world_size // per_node)}
    words = f"num_processes: {world_size} and num_machines: {counts['nodes']}"
    job = pinned(job, {key: (count, words) for key, count in counts.items()}, _ORIGIN)
    return job, Layout.model_validate(job.execution.model_dump(include=set(Layout.model_fields)))
