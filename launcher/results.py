"""A run's result as a model to load: `final/`, one of its checkpoints, or the model that it began from."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardrun.trainer.checkpoint import folder as checkpoints
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import Overrides, load_job
from shardrun.trainer.config.run_folder import RunFolder, read_json


def job_of(run: RunFolder, overrides: Overrides = ()) -> Job:
    return load_job(run.read_job().to_dict(), overrides)


def find_checkpoint(run: RunFolder, name: str | None) -> Path:
    """By its step or its folder. Absent: the one that became `final/`, or else the newest."""
    steps = checkpoints.saved_steps(run)
    if name and not name.isdigit():
        return run.checkpoints / name if (run.checkpoints / name).is_dir() else Path(name).absolute()
    finished = run.read_status().get("state") == "finished"
    step = (
        int(name)
        if name
        else read_json(run.final / "metrics.json").get("step")
        if finished
        else max(steps, default=0)
    )
    if step not in steps:
        have = f"It has those of steps {', '.join(map(str, steps))}." if steps else "Train it first."
        raise UserError(f"{run.path} has no checkpoint{f' of step {step}' if step else ''}. {have}")
    return checkpoints.checkpoint_path(run, step)


def label_names(run: RunFolder) -> list[str]:
    if latest := checkpoints.latest_checkpoint(run):
        return checkpoints.read_state(latest).label_names
    names = read_json(run.final / "config.json").get("id2label", {})
    return (
        [names[key] for key in sorted(names, key=int)]
        if run.read_job().task.endswith("classification")
        else []
    )


def scores_at(run: RunFolder, step: int) -> dict[str, dict[str, float]]:
    """By split."""
    if read_json(run.final / "metrics.json").get("step") == step:
        return {
            name: found
            for name in ("eval", "test")
            if (found := read_json(run.path / f"{name}_results.json"))
        }
    return {"eval": scores} if (scores := run.evaluations().get(step)) else {}


def export_to(run: RunFolder, job: Job, checkpoint: Path, folder: Path, merge: bool) -> None:
    from shardrun.trainer.checkpoint.export import export_checkpoint
    from shardrun.trainer.tasks import load_task

    state, task = checkpoints.read_state(checkpoint), load_task(job)
    checkpoints.check_same_job(checkpoint, state, job)
    task.configure(state.label_names)
    export_checkpoint(task, checkpoint, folder, merge, scores_at(run, state.step))


@contextmanager
def job_for_result(run: RunFolder, job: Job, checkpoint: str | None, base: bool) -> Iterator[Job]:
    """The job with that model as its own. It is the export that is loaded, so that what is tried is what ships."""
    job = job.updated({"execution.deepspeed_config": None})
    if base and checkpoint:
        raise UserError("--base and --checkpoint name two models. Pass one.")
    if base:
        yield job
        return
    finished = run.final.is_dir() and (
        run.read_status().get("state") == "finished" or not checkpoints.saved_steps(run)
    )
    with tempfile.TemporaryDirectory(prefix="shardrun-") as scratch:
        folder = run.final
        if checkpoint or not finished:
            source, folder = find_checkpoint(run, checkpoint), Path(scratch)
            print(f"Using {source}", file=sys.stderr)
            export_to(run, job, source, folder, merge=False)
        changes: dict[str, object] = {
            "name": str(folder),
            "revision": None,
            "chat_template": None,
            "add_tokens": [],
        }
        adapter = (folder / "adapter_config.json").exists()
        changes |= {} if adapter else {"quantization": "none"}
        yield job.updated({f"model.{key}": value for key, value in changes.items()} | {"lora": adapter})
