"""A DeepSpeed config, a preset or the user's own: what it decides, and the values that the job decides."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.config.yaml_text import read_mapping

Config = dict[str, Any]

_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


def launched_config(environment: Mapping[str, str]) -> Config:
    """What `accelerate launch` was told of DeepSpeed: a file, or a few keys of its own config."""
    file = environment.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if file != "none":
        return read_mapping(Path(file))
    zero: Config = {
        "stage": int(environment.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2)),
        "reduce_bucket_size": "auto",
    }
    for part in ("optimizer", "param"):
        variable = f"ACCELERATE_DEEPSPEED_OFFLOAD_{part.upper()}"
        if (device := environment.get(f"{variable}_DEVICE", "none")) != "none":
            path = environment.get(f"{variable}_NVME_PATH")
            zero[f"offload_{part}"] = {"device": device} | ({"nvme_path": path} if device == "nvme" else {})
    clipping = environment.get("ACCELERATE_GRADIENT_CLIPPING", "auto").replace("none", "auto")
    return {
        "zero_optimization": zero,
        "gradient_clipping": clipping if clipping == "auto" else float(clipping),
    }


def _value(config: Config, key: str) -> Any:
    """None where the file leaves the key to us."""
    value: Any = config
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return None if value == "auto" else value


def decided_by(config: Config, origin: str) -> dict[str, tuple[str, str]]:
    """For each `execution` key that the config settles: its value, and the config's own words."""
    stage = _value(config, "zero_optimization.stage")
    if stage not in (1, 2, 3):
        raise UserError(
            f"{origin}: zero_optimization.stage is {stage}. Set it to 1, 2 or 3; "
            "for no sharding, drop the file and use execution.backend=ddp."
        )
    decided = {"backend": (f"zero{stage}", f"zero_optimization.stage: {stage}")}
    decided["offload"] = ("none", "no zero_optimization.offload_optimizer")
    for part, offload in (("optimizer", "optimizer"), ("param", "all")):
        device = _value(config, f"zero_optimization.offload_{part}.device")
        if device not in (None, "none") and (part == "optimizer" or stage == 3):
            decided["offload"] = (offload, f"zero_optimization.offload_{part}.device: {device}")
    switches = {name: _value(config, f"{name}.enabled") for name in ("bf16", "fp16")}
    for name in (name for name, enabled in switches.items() if enabled):
        decided["precision"] = (name, f"{name}.enabled: true")
    if all(enabled is False for enabled in switches.values()):
        decided["precision"] = ("fp32", "bf16.enabled: false and fp16.enabled: false")
    return decided


def pinned(job: Job, decided: Mapping[str, tuple[Any, str]], origin: str) -> Job:
    """The job with those keys pinned. Where the job pins another value, the error names both keys."""
    for key, (value, words) in decided.items():
        if (asked := getattr(job.execution, key)) not in ("auto", value):
            raise UserError(
                f"{origin} has {words}, but the job has execution.{key}={asked}. Change one, or set the job's to auto."
            )
    return job.updated({f"execution.{key}": value for key, (value, _) in decided.items()})


def check_agreement(config: Config, job: Job, origin: str) -> None:
    """The job says what is learned, so the file may repeat its values and may not differ from them."""
    train, kind = job.train, _value(config, "optimizer.type")
    schedule = _value(config, "scheduler.type")
    if kind and str(kind).lower().replace("fused", "") in ("adam", "adamw"):
        kind = "adamw"
    pairs = [
        ("gradient_clipping", None, "train.max_grad_norm", train.max_grad_norm),
        ("train_batch_size", None, "train.global_batch_size", train.global_batch_size),
        ("optimizer.type", kind and str(kind).lower(), "train.optimizer", train.optimizer),
        ("optimizer.params.lr", None, "train.learning_rate", job.learning_rate),
        ("optimizer.params.betas", None, "train.betas", list(train.betas)),
        ("optimizer.params.weight_decay", None, "train.weight_decay", train.weight_decay),
        ("optimizer.params.eps", None, "train.optimizer's fixed eps", 1e-8),
        ("scheduler.type", _SCHEDULES.get(schedule, schedule), "train.schedule", train.schedule),
        ("scheduler.params.warmup_max_lr", None, "train.learning_rate", job.learning_rate),
        ("scheduler.params.warmup_num_steps", None, "train.warmup_steps", train.warmup_steps),
        ("scheduler.params.total_num_steps", None, "train.max_steps", train.max_steps),
    ]
    for key, meaning, job_key, wanted in pairs:
        value = _value(config, key)
        if value is not None and (meaning or value) != wanted:
            raise UserError(
                f"{origin} has {key}: {value}, but the job has {job_key}={wanted}. "
                f'Make them agree, or set {key} to "auto".'
            )


def _without_auto(config: Config) -> Config:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != "auto"
    }


def completed_config(config: Config, job: Job, plan: Plan) -> Config:
    """With no `auto` left. Completing a completed config changes nothing."""
    config = copy.deepcopy(config)
    zero, square = config["zero_optimization"], plan.hidden_size**2
    sizes = {
        "reduce_bucket_size": square,
        "allgather_bucket_size": 16 * square,
        "stage3_prefetch_bucket_size": 9 * square // 10,
        "stage3_param_persistence_threshold": 10 * plan.hidden_size,
        "stage3_max_live_parameters": 24 * square,
        "stage3_max_reuse_distance": 24 * square,
    }
    for key, value in zero.items():
        if value == "auto" and key in sizes:
            zero[key] = sizes[key]
        elif isinstance(value, float) and value.is_integer():
            zero[key] = int(value)
    config = _without_auto(config)
    # The loop builds the optimizer, sets the rate and says where a step ends.
    for key in ("optimizer", "scheduler", "train_batch_size"):
        config.pop(key, None)
    config |= {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": job.train.max_grad_norm,
        "zero_allow_untested_optimizer": True,
        "communication_data_type": "fp32",
        "data_types": config.get("data_types", {}) | {"grad_accum_dtype": "fp32"},
        "bf16": config.get("bf16", {}) | {"enabled": plan.precision == "bf16", "check_grad_overflow": True},
        "fp16": {"hysteresis": 1} | config.get("fp16", {}) | {"enabled": plan.precision == "fp16"},
    }
    return config
