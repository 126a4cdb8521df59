"""Loads a trained or base model for evaluation or prediction. `shardrun eval` runs this module on each rank."""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from shardrun.trainer.checkpoint.run_identity import RunIdentity
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.config.model_files import fetch_weights
from shardrun.trainer.config.plan import Layout, Plan
from shardrun.trainer.config.second_model import frozen_job
from shardrun.trainer.data.examples import Split, read_group
from shardrun.trainer.data.prepare.store import StoredSplit
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.engine.device_settings import use_cores, use_device
from shardrun.trainer.engine.loading import load_objective
from shardrun.trainer.engine.planning import RankPlanner
from shardrun.trainer.engine.reference_pass import ReferencePass, evaluation_batches
from shardrun.trainer.engine.second_models import load_frozen, run_other_reference
from shardrun.trainer.evaluation.runner import Runner
from shardrun.trainer.evaluation.scores import score_split
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.objectives import objective_class
from shardrun.trainer.objectives.reference import ReferenceTable
from shardrun.trainer.run.checksums import checksum
from shardrun.trainer.run.files import read_json, write_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.progress import activity
from shardrun.trainer.tasks import load_task, model_spec, with_labels
from shardrun.trainer.tasks.second_model import SecondModel, find_second_model


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def _second_model(job: Job) -> SecondModel | None:
    """The job's teacher or other reference: as its run had it, unless the evaluation names another."""
    stored = RunIdentity.of_run(RunFolder.of(job))
    is_own = (
        stored.job and Job.model_validate(stored.job).objective.second_model == job.objective.second_model
    )
    return find_second_model(job, stored if is_own else None)


def _reference(job: Job, named: SecondModel | None, plan: Plan, ranks: Ranks, split: Split) -> ReferenceTable:
    """The split's log-probabilities under the `named` reference, or else the model that the run began from."""
    if named is None:
        began = RunFolder.of(job).read_job()
        named = SecondModel("reference", frozen_job(job, began.model, began.lora), model_spec(began))
    fetch_weights(named.spec.files)
    batching = [
        checksum(np.ascontiguousarray(split.lengths)),
        job.objective.name,
        job.train.global_batch_size,
    ]
    table = ReferenceTable(named.spec, plan, ranks, batching)
    say = partial(print, file=sys.stderr) if ranks.is_main else lambda text: None
    if (reference := ReferencePass(job, table, evaluation_batches(job, split), say)).is_needed():
        run_other_reference(reference, named, plan)
    return table


@activity("Loading the model")
def load_runner(
    job: Job, spec: ModelSpec, ranks: Ranks, sharded: bool = False, split: Split | None = None
) -> Runner:
    """Loads the model for inference: a full copy on each rank or, if `sharded`, through FSDP2. A collective.

    With a `split` to score, the objective also gets its teacher, or its reference's log-probabilities.
    """
    layout = Layout(
        backend="fsdp" if sharded else "single", processes_per_node=ranks.world_size if sharded else 1
    )
    open_keys = ("backend", "processes_per_node", "nodes", "offload")
    values: dict[str, object] = dict.fromkeys(open_keys, "auto")
    values |= dict.fromkeys(("gradient_checkpointing", "activation_offload", "compile"), False)
    values |= {"context_parallel": 1, "shard_group": layout.world_size}
    changes = {f"execution.{key}": value for key, value in values.items()}
    changes |= {} if split else {"objective": None}  # Predicting needs no loss, nor the user's code for one.
    job = job.updated(changes | {"train.optimizer": "adamw"})
    second = _second_model(job) if split else None
    plan = RankPlanner(job, spec, layout, ranks, second=second.spec if second else None).plan()
    longest = int(split.lengths.max()) if split else 2**30
    use_cores(ranks)
    use_device(ranks, plan)
    frozen_plan = plan.model_copy(update={"longest_example": longest})
    needs_reference = objective_class(job).needs_reference(job)
    reference = _reference(job, second, frozen_plan, ranks, split) if split and needs_reference else None
    teacher = load_frozen(second, frozen_plan, ranks) if second and job.objective.teacher else None
    objective, plan = load_objective(job, spec, plan, ranks, longest, trains=False)
    objective.reference, objective.teacher = reference, teacher
    if split:
        objective.metric_names = objective.metrics_for(job, read_group(split, 0))
    return Runner(objective, plan.micro_batch_tokens, warn)


def score_request(folder: Path) -> None:
    """Scores a split. The folder holds `request.json`, and receives `scores.json` and `predictions.jsonl`."""
    request, ranks = read_json(folder / "request.json"), Ranks()
    job, split = load_job(request["job"]), StoredSplit(Path(request["split"]))
    spec = with_labels(job, model_spec(job), request["label_names"])
    runner = load_runner(job, spec, ranks, request["sharded"], split)
    with activity("Evaluating"):
        scores = score_split(runner, load_task(job).predictor(job, spec), split, folder / "predictions.jsonl")
    if ranks.is_main:
        write_json(folder / "scores.json", scores)


if __name__ == "__main__":
    score_request(Path(sys.argv[1]))
