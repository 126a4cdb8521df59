"""Reconciling a DeepSpeed config, a preset or the user's own, with the job.

The config decides the backend, the offload and the precision. The job decides everything that affects what is
learned, such as the learning rate and the batch size.
"""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.yaml_text import read_mapping

Config = dict[str, Any]

_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# Settings that would change what is learned: each has its harmless values, and the effect of any other.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "zero_optimization.offload_optimizer.ratio": (
        (1,),
        "steps a part of the weights with a second optimizer",
    ),
    "zero_optimization.offload_optimizer.super_offload": ((False,), "replaces the optimizer"),
    "zero_optimization.zenflow": ((), "replaces the optimizer"),
    "zero_optimization.reflow": ((), "replaces the optimizer"),
    "data_types.buffer_dtype": (("fp32", "float32"), "rounds buffers such as the rotary frequencies"),
}


def launched_config(environment: Mapping[str, str]) -> Config:
    """Return the DeepSpeed config that `accelerate launch` was given, as a file or as keys of its own config."""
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
    """Look up a dotted key. Returns None if it is absent or "auto"."""
    value: Any = config
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return None if value == "auto" else value


def decided_by(config: Config, origin: str) -> dict[str, tuple[str, str]]:
    """Maps each `execution` key that the config decides to its value, and to the setting that errors should quote."""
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
    """Sets the job's `execution` keys in `decided`. Raises `UserError` if the job has another value for one of them."""
    for key, (value, words) in decided.items():
        if (asked := getattr(job.execution, key)) not in ("auto", value):
            raise UserError(
                f"{origin} has {words}, but the job has execution.{key}={asked}. Change one, or set the job's to auto."
            )
    return job.updated({f"execution.{key}": value for key, (value, _) in decided.items()})


def check_agreement(config: Config, job: Job, origin: str) -> None:
    """Raises `UserError` if the config contradicts the job's hyperparameters, or has an unsupported setting."""
    for key, (harmless, effect) in _UNSUPPORTED.items():
        if (value := _value(config, key)) not in (None, *harmless):
            raise UserError(f"{origin} has {key}: {value}, which {effect}. Remove it.")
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
    """Return the config to give DeepSpeed, with no "auto" left. Applying this twice changes nothing."""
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
    # The training loop builds the optimizer, sets the learning rate and handles gradient accumulation.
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
