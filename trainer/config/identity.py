"""The part of a job that says what is learned, which a resume may not change."""

import hashlib
import json
from typing import Any

from shardrun.trainer.config.auto_keys import AUTO_KEYS, is_auto
from shardrun.trainer.config.job import Job

EXECUTION_ONLY = (
    # Where and how the job runs.
    "output", "name", "execution", "slurm", "report_to", "model.trust_remote_code",
    # How long it runs. A resume with another length says that its schedule changes.
    "train.epochs", "train.max_steps", "eval.patience",
    # What is measured and stored on the way, and what is done with the result.
    "eval.every", "eval.hooks", "eval.allow_code_execution", "eval.max_new_tokens", "eval.num_beams",
    "checkpoint", "export",
)  # fmt: skip
"""The keys and whole sections that a resume may change. Every other key, and so any new one, identifies the run."""
GUARDED_BY_THE_EXAMPLES = ("path", "encoding", "columns", "ignore")
"""Keys of `data` and of its sources that matter only through the examples, which have a fingerprint of their own."""
_SPLITS = ("data.train", "data.eval", "data.test")


def learning_keys(job: Job) -> dict[str, Any]:
    """Return the job's values that a resume may not change, by dotted key."""
    values = job.to_dict() | {"objective": job.objective.options}
    keys: dict[str, Any] = {"task": job.task, "objective": job.objective.name, "lora": job.lora is not None}
    for section, value in values.items():
        if section in EXECUTION_ONLY:
            continue
        if isinstance(value, dict):
            keys |= {f"{section}.{key}": inner for key, inner in value.items()}
        else:
            keys.setdefault(section, value)
    return {key: value for key, value in keys.items() if key not in EXECUTION_ONLY}


def job_fingerprint(job: Job) -> str:
    """Hash the job's `learning_keys`. The hash names the default run folder.

    Keys at their defaults are left out, so that a release which adds a key keeps each run's folder.
    """
    least = {"task": job.task, "model": {"name": ""}, "data": {"train": ""}, "lora": job.lora is not None}
    defaults = learning_keys(Job.model_validate(least))
    defaults |= {f"objective.{key}": value for key, value in job.objective.traits.options.items()}
    keys = {key: value for key, value in learning_keys(job).items() if value != defaults.get(key)}
    keys |= {"task": job.task, "lora": job.lora is not None}
    # Adding this key after an error about an unread field must not move the run to another folder.
    keys.pop("data.ignore", None)
    for split in ("train", "eval", "test"):
        keys[f"data.{split}"] = [
            source.model_dump(exclude_defaults=True) for source in getattr(job.data, split)
        ]
    return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()


def _source_keys(source: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in source.items()
        if key not in GUARDED_BY_THE_EXAMPLES and value is not None
    }


def changed_keys(old: Job, new: Job) -> list[str]:
    """List the keys that a resume may not change and that differ, each as `key (was ..., now ...)`.

    Data may move, be saved in another encoding or have its columns renamed, since the data's fingerprint guards the
    examples. It also guards a key that one of the jobs leaves at `auto`.
    """
    before, after = learning_keys(old), learning_keys(new)
    unresolved = [key for key in AUTO_KEYS if is_auto(old, key) or is_auto(new, key)]
    for keys in (before, after):
        for key in (*GUARDED_BY_THE_EXAMPLES, *unresolved):
            keys.pop(f"data.{key}", None)
        for split in _SPLITS:
            keys[split] = list(map(_source_keys, keys[split]))
    # With another method or another loss, all of its options differ too.
    switched = [key for key in ("lora", "objective") if before[key] != after[key]]
    return [
        f"{key} (was {json.dumps(before.get(key))}, now {json.dumps(after.get(key))})"
        for key in switched or after | before
        if before.get(key) != after.get(key)
    ]
