"""`shardrun eval`: scoring a model, or a server, on a run's held-out rows or on any others."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardrun.launcher.results.models import TEMPORARY_REMEDY
from shardrun.launcher.results.subjects import Subject, chosen_overrides, open_subject
from shardrun.launcher.runs.generated_files import accelerate_program, write_accelerate_file
from shardrun.launcher.runs.job_inputs import check_inputs_are_spared
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import Overrides, load_job, parsed_overrides
from shardrun.trainer.config.traits import BACKENDS
from shardrun.trainer.data.prepare.hold_out import shuffled
from shardrun.trainer.data.prepare.store import StoredSplit
from shardrun.trainer.evaluation.hooks import check_hooks, check_hooks_on
from shardrun.trainer.run.disk import write_problem, writing_to
from shardrun.trainer.run.files import read_json, write_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import RECORD_FILE, Record, read_record, replacing_recorded
from shardrun.trainer.run.progress import activity
from shardrun.trainer.util.errors import UserError

_PREDICTIONS = "predictions.jsonl"
_SAMPLE_KEY = "data.max_samples"


def open_for_scoring(name: str, overrides: Overrides) -> Subject:
    """Open the model to evaluate. An override of `data.max_samples` limits the scored rows, not the training rows."""
    others = chosen_overrides(overrides, lambda key: key != _SAMPLE_KEY)
    subject, asked = open_subject(name, others), dict(parsed_overrides(overrides)).get(_SAMPLE_KEY)
    return replace(subject, most_rows=load_job(subject.job.to_dict(), {_SAMPLE_KEY: asked}).data.max_samples)


def _split(subject: Subject, job: Job) -> StoredSplit:
    """Return the rows of `data.eval` or, without any, those that the run held out."""
    from shardrun.trainer.data.prepare.splits import prepare_split
    from shardrun.trainer.resolving.job import resolve
    from shardrun.trainer.resolving.spec import model_spec, row_encoder

    trained = subject.as_trained
    if trained and not job.data.eval:
        resolved = resolve(job, trained.stored)
        check_hooks_on(job, resolved.spec.tokenizer)
        if (as_then := trained.with_own_splits(job, resolved.data)) != job:
            resolved = resolve(as_then, trained.stored)
        trained.check_rows(job, resolved.spec, resolved.data)
        split = resolved.data.eval
    else:
        spec = model_spec(job)
        check_hooks_on(job, spec.tokenizer)
        if trained:
            trained.check_rows(job, spec, None)
        split = prepare_split(job, row_encoder(job, spec), job.data.eval, subject.label_names, notify=_note)
    if split is None:
        raise UserError(f"{job.output} held no rows out. Pass --data FILE.")
    assert isinstance(split, StoredSplit)
    return split


def _note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def _ranks(run: RunFolder | None, job: Job) -> tuple[int, bool]:
    """Return the number of ranks, and whether to shard. A model that was trained unsharded fits on one device."""
    import torch

    asked, plan = job.execution.processes_per_node, run.read_plan() if run else None
    count = max(1, torch.cuda.device_count()) if asked == "auto" else asked
    backend = job.execution.backend if job.execution.backend != "auto" or plan is None else plan.backend
    return count, count > 1 and backend in BACKENDS and BACKENDS[backend].shards_weights


def _score(subject: Subject, job: Job, split: StoredSplit, scratch: Path) -> dict[str, float]:
    """Score the job's model on the split, in this process or on several ranks, which write into `scratch`."""
    count, sharded = _ranks(subject.run, job)
    request = {"job": job.to_dict(), "split": str(split.folder), "label_names": subject.label_names}
    write_json(scratch / "request.json", request | {"sharded": sharded})
    if count == 1:
        from shardrun.trainer.engine.inference import score_request

        score_request(scratch)
    else:
        launch = [
            *accelerate_program(),
            "launch",
            "--config_file",
            str(write_accelerate_file(scratch, count)),
        ]
        command = [*launch, "-m", "shardrun.trainer.engine.inference", str(scratch)]
        if subprocess.run(command, stdout=sys.__stderr__, check=False).returncode:
            raise SystemExit("error: the evaluation failed, as shown above.")
    return read_json(scratch / "scores.json")


def _evaluate(
    subject: Subject, data: list[str], label: str, score: Callable[[StoredSplit, Path], dict[str, float]]
) -> tuple[dict[str, float], Path]:
    """Call `score` with the rows and a scratch folder, and store its results in a folder named after `label`."""
    job, run = subject.job, subject.run
    check_hooks(job)
    rows_job = load_job(job.to_dict(), {"data.eval": data}) if data else job
    if not (run or rows_job.data.eval):
        raise UserError(f"{job.model.name} is a model, which has no rows of its own. Pass --data FILE.")
    name = "+".join(Path(path).name.partition(".")[0] for path in data) or "eval"
    if subject.most_rows:
        name = f"{subject.most_rows}-of-{name}"
    home = run.evaluations_folder if run else Path.cwd() / "runs" / "evaluations"
    output = home / re.sub(r"[^\w.+-]", "_", f"{label}-on-{name}")[:200]
    remedy = f"Free some space, or {'copy the run to' if run else 'work in'} a folder that can be written to."
    check_inputs_are_spared(
        rows_job,
        [output / "results.json", output / _PREDICTIONS],
        "The evaluation",
        "Give --data a copy of it.",
    )
    earlier = (read_record(output / RECORD_FILE) or Record()).files
    with writing_to(output, remedy), replacing_recorded(output, earlier) as draft:
        if problem := write_problem(draft):
            raise UserError(f"Cannot write {output}: {problem}. {remedy}")
        split = _split(subject, rows_job)
        with tempfile.TemporaryDirectory() as scratch:
            if subject.most_rows:
                drawn = shuffled(np.unique(split.rows), job.data.seed)[: subject.most_rows]
                split = split.copy_rows(drawn, Path(scratch) / "rows")
            scores = score(split, Path(scratch))
            if (predictions := Path(scratch) / _PREDICTIONS).exists():
                shutil.copyfile(predictions, draft / _PREDICTIONS)
        write_json(draft / "results.json", scores)
    return scores, output


def score_model(
    subject: Subject, data: list[str], checkpoint: str | None, base: bool
) -> tuple[dict[str, float], Path]:
    """Evaluate a model on the sources in `data` or, if there are none, on its run's eval split.

    Returns the metrics, and the folder that holds them with the predictions.
    """
    loading = subject.as_loaded(checkpoint, base)

    def on_model(split: StoredSplit, scratch: Path) -> dict[str, float]:
        if subject.as_trained:
            subject.as_trained.check_objective(subject.job)
        with loading as loaded, writing_to(scratch, TEMPORARY_REMEDY):
            return _score(subject, loaded, split, scratch)

    label = "base" if base else Path(checkpoint).name if checkpoint else "final"
    return _evaluate(
        subject, data, label if subject.run else "-".join(Path(subject.job.model.name).parts[-2:]), on_model
    )


def score_on_server(
    subject: Subject, data: list[str], url: str, model: str | None
) -> tuple[dict[str, float], Path]:
    """Score an OpenAI-compatible server's answers, and return the metrics and their folder. There is no loss."""
    from shardrun.launcher.results.server_scoring import Server, score_server

    job = subject.job
    if not (job.traits.causal and job.traits.generates):
        raise UserError(f"--server scores generated replies, which {job.task} has not. Leave it out.")
    server = Server(url, model)
    if job.eval.num_beams > 1:
        _note("A server decodes greedily, so eval.num_beams is not used.")
    if not job.eval.hooks:
        _note("A server gives no loss, and the job has no eval.hooks, so exact_match is used.")
        job = job.updated({"eval.hooks": ["exact_match"]})
    return _evaluate(
        replace(subject, job=job),
        data,
        f"server-{Path(server.model).name}",
        lambda split, scratch: score_server(server, job, split, scratch / _PREDICTIONS),
    )


def score_subject(
    subject: Subject, data: list[str], checkpoint: str | None, base: bool, server: str | None,
    server_model: str | None,
) -> tuple[dict[str, float], Path]:  # fmt: skip
    if server and (base or checkpoint):
        raise UserError("--server scores the model that the server has. Leave out --base and --checkpoint.")
    if server_model and not server:
        raise UserError("--server-model needs --server URL.")
    with activity("Preparing to evaluate"):
        if server:
            return score_on_server(subject, data, server, server_model)
        return score_model(subject, data, checkpoint, base)
