"""The part of a job that says what is learned, which a resume may not change."""

import hashlib
import json
from typing import Any

from shardrun.trainer.config.job import Job

_MAY_CHANGE = ("train.epochs", "train.max_steps", "model.trust_remote_code")
_SPLITS = ("data.train", "data.eval", "data.test")


def learning_keys(job: Job) -> dict[str, Any]:
    values = job.to_dict()
    keys: dict[str, Any] = {"task": job.task, "lora": job.lora is not None}
    for section in ("model", "lora", "data", "train"):
        keys |= {f"{section}.{key}": value for key, value in (values[section] or {}).items()}
    keys |= {"eval.best": job.eval.best, "eval.greater_is_better": job.eval.greater_is_better}
    return {key: value for key, value in keys.items() if key not in _MAY_CHANGE}


def job_fingerprint(job: Job) -> str:
    """Keys at their defaults are left out, so that a release which adds a key keeps each run's folder."""
    least = {"task": job.task, "model": {"name": ""}, "data": {"train": ""}, "lora": job.lora is not None}
    defaults = learning_keys(Job.model_validate(least))
    keys = {key: value for key, value in learning_keys(job).items() if value != defaults.get(key)}
    keys |= {"task": job.task, "lora": job.lora is not None}
    for split in ("train", "eval", "test"):
        keys[f"data.{split}"] = [
            source.model_dump(exclude_defaults=True) for source in getattr(job.data, split)
        ]
    return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()


def changed_keys(old: Job, new: Job) -> list[str]:
    """What differs, as `key (was ..., now ...)`. Data may move: its fingerprint guards the contents."""
    before, after = learning_keys(old), learning_keys(new)
    for keys in (before, after):
        for split in _SPLITS:
            keys[split] = [{k: v for k, v in source.items() if k != "path" and v} for source in keys[split]]
    if before["lora"] != after["lora"]:
        return [f"lora (was {json.dumps(before['lora'])}, now {json.dumps(after['lora'])})"]
    return [
        f"{key} (was {json.dumps(before[key])}, now {json.dumps(after[key])})"
        for key in after
        if before[key] != after[key]
    ]
