"""`shardrun export`: the adapter or the merged model, from `final/` or any checkpoint, and its push."""

import shutil
from pathlib import Path

from shardrun.launcher.results import (
    export_to,
    find_checkpoint,
    job_for_result,
    job_of,
    label_names,
    scores_at,
)
from shardrun.trainer.checkpoint.folder import saved_steps
from shardrun.trainer.checkpoint.hub import PushError, check_push, push
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.run_folder import RunFolder, read_json


def _check_target(run: RunFolder, folder: Path) -> None:
    empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not empty and (folder == run.final or not (folder / "training_config.json").exists()):
        raise UserError(f"--out: {folder} is not empty, and is no earlier export. Give a new folder.")
    if not empty and (others := sorted(path.name for path in folder.iterdir() if path.is_dir())):
        raise UserError(f"--out: exporting again would delete {folder / others[0]}. Give a new folder.")


def _from_final(run: RunFolder, job: Job, folder: Path, merge: bool) -> None:
    """For a run whose checkpoints have been deleted."""
    from shardrun.trainer.checkpoint.export import export_adapter_merged
    from shardrun.trainer.tasks import load_task

    if not merge or not (run.final / "adapter_config.json").exists():
        shutil.copytree(run.final, folder, dirs_exist_ok=True)
        return
    with job_for_result(run, job, None, base=False) as loaded:
        task, plan = load_task(loaded), run.read_plan()
        task.configure(label_names(run))
        step = read_json(run.final / "metrics.json")["step"]
        export_adapter_merged(
            task, job, folder, plan.precision if plan else "fp32", step, scores_at(run, step)
        )


def export_run(
    run: RunFolder,
    out: Path | None,
    merge: bool,
    checkpoint: str | None,
    pushes: bool,
    hub: str | None,
    public: bool,
) -> None:
    job = job_of(run, {"export.hub": hub} if hub else {})
    if pushes and job.export.hub is None:
        raise UserError("--push needs a repository. Pass --hub OWNER/NAME.")
    if pushes and job.export.hub:
        check_push(job.export.hub)
    finished = run.final.is_dir() and run.read_status().get("state") == "finished"
    source = (
        None
        if run.final.is_dir() and not checkpoint and not saved_steps(run)
        else find_checkpoint(run, checkpoint)
    )
    if finished and not (out or checkpoint or merge):
        folder = run.final
    else:
        from shardrun.trainer.checkpoint.export import replacing

        name = (source.name if source else "final") + "-merged" * (merge and job.lora is not None)
        folder = out.absolute() if out else run.path / "exports" / name
        _check_target(run, folder)
        with replacing(folder) as partial:
            export_to(run, job, source, partial, merge) if source else _from_final(run, job, partial, merge)
    print(f"The export is in {folder}")
    if pushes and job.export.hub:
        try:
            print(f"Pushed to {push(folder, job.export.hub, job.export.private and not public)}")
        except PushError as error:
            raise SystemExit(f"error: {error}") from None
