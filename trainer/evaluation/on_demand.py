"""A trained model, or its base, loaded to be scored or asked. As a module, it is the ranks of `shardrun eval`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.config.plan import Layout
from shardrun.trainer.config.run_folder import read_json, write_json
from shardrun.trainer.data.store import StoredSplit
from shardrun.trainer.device_settings import use_cores, use_device
from shardrun.trainer.evaluation.runner import Runner
from shardrun.trainer.evaluation.scores import score_split
from shardrun.trainer.fit.local import plan_for_rank
from shardrun.trainer.loading import load_backend
from shardrun.trainer.ranks import Ranks
from shardrun.trainer.tasks import load_task

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Task


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def load_runner(task: Task, ranks: Ranks, sharded: bool = False, longest: int = 2**30) -> Runner:
    """Without gradients, ranks that each hold the model need no backend to join them."""
    layout = Layout(
        backend="fsdp" if sharded else "single", processes_per_node=ranks.world_size if sharded else 1
    )
    open_keys = ("backend", "processes_per_node", "nodes", "offload")
    changes = {f"execution.{key}": "auto" for key in open_keys} | {"execution.gradient_checkpointing": False}
    task.job = task.job.updated(changes | {"execution.compile": False, "train.optimizer": "adamw"})
    plan = ranks.from_first(plan_for_rank(task, layout, None))
    use_cores(ranks)
    use_device(ranks, plan)
    backend, plan = load_backend(task, plan, ranks, longest, trains=False)
    return Runner(task, backend, plan.micro_batch_tokens, warn)


def score_request(folder: Path) -> None:
    """The folder holds `job.yaml` and `request.json`, and receives `scores.json`."""
    request, ranks = read_json(folder / "request.json"), Ranks()
    task, split = load_task(load_job(folder / "job.yaml")), StoredSplit(Path(request["split"]))
    task.configure(request["label_names"])
    runner = load_runner(task, ranks, request["sharded"], int(split.lengths.max()))
    scores = score_split(runner, split, Path(request["predictions"]))
    if ranks.is_first:
        write_json(folder / "scores.json", scores)


if __name__ == "__main__":
    score_request(Path(sys.argv[1]))
