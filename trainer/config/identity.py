"""The part of a job that says what is learned, which a resume may not change."""

import hashlib
import json
from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.open_keys import OPEN_KEYS, is_open

_MAY_CHANGE = ("train.epochs", "train.max_steps", "model.trust_remote_code")
_SPLITS = ("data.train", "data.eval", "data.test")


def learning_keys(job: Job) -> dict[str, Any]:
    """Return the job's values that a resume may not change, by dotted key."""
    values = job.to_dict()
    keys: dict[str, Any] = {"task": job.task, "objective": job.objective.name, "lora": job.lora is not None}
    keys |= {f"objective.{key}": value for key, value in job.objective.options.items()}
    for section in ("model", "lora", "data", "train"):
        keys |= {f"{section}.{key}": value for key, value in (values[section] or {}).items()}
    keys |= {"eval.best": job.eval.best, "eval.greater_is_better": job.eval.greater_is_better}
    return {key: value for key, value in keys.items() if key not in _MAY_CHANGE}


def job_fingerprint(job: Job) -> str:
    """Hash the job's `learning_keys`. The hash names the default run folder.

    Keys at their defaults are left out, so that a release which adds a key keeps each run's folder.
    """
    least = {"task": job.task, "model": {"name": ""}, "data": {"train": ""}, "lora": job.lora is not None}
    defaults = learning_keys(Job.model_validate(least))
    defaults |= {f"objective.{key}": value for key, value in job.objective.traits.options.items()}
    keys = {key: value for key, value in learning_keys(job).items() if value != defaults.get(key)}
    keys |= {"task": job.task, "lora": job.lora is not None}
    for split in ("train", "eval", "test"):
        keys[f"data.{split}"] = [
            source.model_dump(exclude_defaults=True) for source in getattr(job.data, split)
        ]
    return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()


def changed_keys(old: Job, new: Job) -> list[str]:
    """List the keys that a resume may not change and that differ, each as `key (was ..., now ...)`.

    Data may move or be saved in another encoding, since the data's fingerprint guards the contents. It also
    guards a key that one of the jobs leaves open.
    """
    before, after = learning_keys(old), learning_keys(new)
    unsettled = [f"data.{key}" for key in OPEN_KEYS if is_open(old, key) or is_open(new, key)]
    for keys in (before, after):
        for key in ("data.encoding", *unsettled):
            del keys[key]
        for split in _SPLITS:
            keys[split] = [
                {key: value for key, value in source.items() if value and key not in ("path", "encoding")}
                for source in keys[split]
            ]
    # With another method or another loss, all of its options differ too.
    switched = [key for key in ("lora", "objective") if before[key] != after[key]]
    return [
        f"{key} (was {json.dumps(before.get(key))}, now {json.dumps(after.get(key))})"
        for key in switched or after | before
        if before.get(key) != after.get(key)
    ]
