"""Running `shardrun train` on a model with random weights, and reading what the run recorded."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from .sizes import Model
from .stage import SHARDRUN, Stage

ONE_DEVICE = {"execution.backend": "single", "execution.processes_per_node": 1}
LONG = 4
"""The long rows have this many times the size's length."""


class Inputs(NamedTuple):
    """A model's folder, and a JSONL file of token ids for it."""

    model: Path
    rows: Path


class Run(NamedTuple):
    """The contents of a finished run's plan.json, and the `step` and `memory` events of its metrics.jsonl."""

    plan: dict[str, Any]
    steps: list[dict[str, Any]]
    memory: dict[str, Any]


def inputs_for(stage: Stage, model: Model, length: int) -> Inputs:
    """Return the model and rows, writing them if no stage has yet. `length` is the size's, or `LONG` times that."""
    size, folder = stage.size, stage.work / model.name
    if not folder.exists():
        rows = size.batch_size * (size.warmup_steps + size.timed_steps)
        command = [sys.executable, "-m", f"{__package__}.inputs", folder, json.dumps(model.config), rows]
        stage.run([*command, size.length, LONG * size.length])
    return Inputs(folder / "model", folder / f"rows-{length}.jsonl")


def overrides(stage: Stage, keys: dict[str, Any]) -> list[str]:
    """Return the overrides that all stages share, followed by `keys`, as command-line arguments."""
    shared = {
        "data.eval_size": 0,
        "data.shuffle": False,
        "data.max_length": LONG * stage.size.length,
        "train.global_batch_size": stage.size.batch_size,
    }
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in (shared | keys).items()
    ]


def train(stage: Stage, inputs: Inputs, keys: dict[str, Any]) -> Run:
    """Train and return the run's records. Its folder is deleted, since a full fine-tune's checkpoint is large."""
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=stage.work))
    try:
        words = overrides(stage, keys | {"output": str(folder)})
        stage.run([*SHARDRUN, "train", "--model", inputs.model, "--data", inputs.rows, *words])
        events = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        steps, memory = ([event for event in events if event["event"] == kind] for kind in ("step", "memory"))
        return Run(json.loads((folder / "plan.json").read_text()), steps, memory[-1])
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def describe_plan(plan: dict[str, Any]) -> str:
    """Describe the settings that a run ended with, and any check that failed at its start."""
    parts = [plan["precision"], f"{plan['attention']} attention"]
    parts += [f"fused {' + '.join(plan['fused_kernels'])}" if plan["fused_kernels"] else "nothing fused"]
    parts += [f"{plan['micro_batch_tokens']:,} tokens per micro-batch"]
    if plan["checkpointed_layers"]:
        parts.append(f"{plan['checkpointed_layers']} layers checkpointed")
    if plan["selective_checkpointing"]:
        parts.append("selective checkpointing")
    parts += [f"**{name} failed its check**: {why}" for name, why in plan["failed_checks"].items()]
    return ", ".join(parts)
