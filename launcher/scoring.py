"""`shardrun eval`: scoring a run's model on its own held-out rows, or on any others."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from shardrun.launcher.results import job_for_result, label_names
from shardrun.launcher.run_files import accelerate_program, write_accelerate_file
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.config.run_folder import RunFolder, read_json, write_json
from shardrun.trainer.data.store import StoredSplit
from shardrun.trainer.evaluation.hooks import check_hooks


def _split(run: RunFolder, job: Job, own_rows: bool) -> StoredSplit:
    from shardrun.trainer.data.prepare import prepare_data, prepare_split
    from shardrun.trainer.tasks import load_task

    encoding = load_task(job).encoding()
    if own_rows:
        split = prepare_data(job, encoding).eval
    else:
        split = prepare_split(job, encoding, job.data.eval, label_names(run), notify=_note)
    if split is None:
        raise UserError(f"{run.path} held no rows out. Pass --data FILE.")
    assert isinstance(split, StoredSplit)
    return split


def _note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def _ranks(run: RunFolder, job: Job) -> tuple[int, bool]:
    """How many, and whether they share one model. A model that trained unsharded fits on one device."""
    import torch

    asked, plan = job.execution.processes_per_node, run.read_plan()
    count = max(1, torch.cuda.device_count()) if asked == "auto" else asked
    backend = job.execution.backend if job.execution.backend != "auto" or plan is None else plan.backend
    return count, count > 1 and backend in ("zero3", "fsdp")


def score_run(
    run: RunFolder, job: Job, data: list[str], checkpoint: str | None, base: bool
) -> tuple[dict[str, float], Path]:
    """Returns the scores, and the folder that holds them with the predictions."""
    check_hooks(job)
    rows_job = load_job(job.to_dict(), {"data.eval": data}) if data else job
    split = _split(run, rows_job, own_rows=not rows_job.data.eval)
    model = "base" if base else Path(checkpoint).name if checkpoint else "final"
    name = "+".join(Path(path).name.partition(".")[0] for path in data) or "eval"
    output = run.path / "evaluations" / re.sub(r"[^\w.+-]", "_", f"{model}-on-{name}")[:200]
    output.mkdir(parents=True, exist_ok=True)
    count, sharded = _ranks(run, job)
    with job_for_result(run, job, checkpoint, base) as loaded, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        RunFolder(folder).write_job(loaded)
        request = {"split": str(split.folder), "label_names": label_names(run), "sharded": sharded}
        write_json(folder / "request.json", request | {"predictions": str(output / "predictions.jsonl")})
        if count == 1:
            from shardrun.trainer.evaluation.on_demand import score_request

            score_request(folder)
        else:
            launch = [
                *accelerate_program(),
                "launch",
                "--config_file",
                str(write_accelerate_file(folder, count)),
            ]
            command = [*launch, "-m", "shardrun.trainer.evaluation.on_demand", scratch]
            if subprocess.run(command, stdout=sys.__stderr__, check=False).returncode:
                raise SystemExit("error: the evaluation failed, as shown above.")
        scores = read_json(folder / "scores.json")
    write_json(output / "results.json", scores)
    return scores, output
