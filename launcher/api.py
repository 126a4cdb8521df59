"""The Python API. Each function does the same as the command of that name, except that `eval` is `evaluate`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardrun.launcher.python_values import Rows
    from shardrun.trainer.config.job import Job
    from shardrun.trainer.config.job_file import JobSource, Overrides


def _job(job: JobSource, overrides: Overrides, model: str | None, data: Rows) -> Job:
    from shardrun.launcher.python_values import plain_job
    from shardrun.trainer.config.job_file import load_job

    job, overrides, data = plain_job(job, overrides, data)
    return load_job(job, overrides, model=model, data=data)


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Show progress as the command line does, and turn a `SystemExit` into a `RuntimeError`."""
    from shardrun.trainer.reporting.console import showing_progress
    from shardrun.trainer.util.library_defaults import set_library_defaults

    set_library_defaults()
    try:
        with showing_progress():
            yield
    except SystemExit as error:
        raise RuntimeError(str(error.code).removeprefix("error: ")) from None


@_as_a_command()
def train(
    job: JobSource = None,
    overrides: Overrides = (),
    *,
    model: str | None = None,
    data: Rows = None,
    debug: bool = False,
    stop_at_step: int | None = None,
    restart: bool = False,
    checkpoint: str | Path | None = None,
) -> dict[str, Any]:
    """Train as `shardrun train` does, resuming if the run folder has a checkpoint. Blocks until the run ends.

    `job` is a YAML or JSON file, or a mapping of its keys. `overrides` are `key=value` strings or a mapping of dotted
    keys. `model` and `data` set `model.name` and `data.train`.

    Any split may be a `datasets.Dataset`, a DataFrame or a list of dicts. Its rows are then stored with the run. A hook
    or the objective may be a function, provided that another process can import it.

    `debug` runs a few steps in this process, in a separate folder. `stop_at_step` saves and stops after that step.
    `restart` deletes the folder's run and begins again. `checkpoint` is a checkpoint folder to resume from.

    Returns the same dict as `status`, with a `state` of "finished" or "stopped". Raises `UserError` for a job that
    cannot work, and `RuntimeError` for a run that fails.
    """
    from shardrun.launcher.cluster.allocation import current_site
    from shardrun.launcher.runs.training import debug_job, run_training
    from shardrun.trainer.util.errors import Exit

    loaded = _job(job, overrides, model, data)
    if debug:
        loaded = debug_job(loaded, overrides, stop_at_step)
    start = Path(checkpoint) if checkpoint else None
    outcome = run_training(
        loaded, current_site(debug), debug=debug, stop_at_step=stop_at_step, restart=restart, start=start
    )
    result = status(loaded.output)
    if outcome == Exit.FAILED:
        raise RuntimeError(result["error"])
    return result


@_as_a_command()
def plan(
    job: JobSource = None,
    overrides: Overrides = (),
    *,
    model: str | None = None,
    data: Rows = None,
    hardware: str | None = None,
) -> dict[str, Any]:
    """Plan a job without loading weights, and return what `shardrun plan --json` prints.

    Give the job as you would to `train`, with or without data. `hardware` is a catalogue name such as "8xa100-80gb" or
    the file of a saved profile, and defaults to this machine.

    A job that does not fit still gets a plan, with `fits` false and `advice`. An invalid job raises `UserError`.
    """
    from shardrun.launcher.hardware import detect_hardware, load_hardware
    from shardrun.launcher.planning.dry_run import load_job_for_plan, plan_only
    from shardrun.launcher.python_values import plain_job

    job, overrides, data = plain_job(job, overrides, data)
    loaded = load_job_for_plan(job, overrides, model, data)
    profile = load_hardware(hardware) if hardware else detect_hardware()
    return plan_only(loaded, profile).model_dump(mode="json")


@_as_a_command()
def data(
    job: JobSource = None,
    overrides: Overrides = (),
    *,
    model: str | None = None,
    data: Rows = None,
    rows: int = 3,
) -> dict[str, Any]:
    """Tokenize a job's data, and return what `shardrun data --json` prints. Give the job as you would to `train`.

    The result has statistics for each split, and the first `rows` training examples with their labels. The tokenized
    data is cached for later runs. Raises `UserError` if the job or its data cannot be used.
    """
    from shardrun.launcher.diagnostics.data_inspection import inspect_data

    return inspect_data(_job(job, overrides, model, data), rows)


def status(run: str | Path) -> dict[str, Any]:
    """Return what `shardrun status --json` prints for a run's or a sweep's folder.

    `state` is "queued", "running", "stopped", "finished" or "failed". It is checked against the run's locks and
    against Slurm, so a run that was killed shows as failed. Raises `UserError` if the folder holds no run.
    """
    from shardrun.launcher.runs.status import current_status
    from shardrun.launcher.sweeps.folder import SweepFolder
    from shardrun.launcher.sweeps.status import sweep_status
    from shardrun.trainer.run.folder import RunFolder

    return sweep_status(folder) if (folder := SweepFolder.at(run)) else current_status(RunFolder.open(run))


@_as_a_command()
def sweep(
    job: JobSource = None,
    overrides: Overrides = (),
    *,
    model: str | None = None,
    data: Rows = None,
    train_all: bool = False,
    submit: bool | None = None,
    restart: bool = False,
) -> dict[str, Any]:
    """Train one run for each combination of the list-valued overrides, and return what `shardrun sweep --json` prints.

    Give the job as you would to `train`. `train_all` stops no run early, `submit` chooses between Slurm (true) and this
    machine, and `restart` deletes the sweep's runs first. Blocks until the sweep ends or, on Slurm, is queued. Raises
    `RuntimeError` if every run fails.
    """
    from shardrun.launcher.python_values import plain_job
    from shardrun.launcher.sweeps.grid import load_grid
    from shardrun.launcher.sweeps.sweeping import run_sweep

    job, overrides, data = plain_job(job, overrides, data)
    grid = load_grid(job, overrides, model, data)
    result = run_sweep(grid, stops_early=not train_all, restart=restart, on_slurm=submit)
    if result["state"] == "failed":
        raise RuntimeError(result["error"])
    return result


@_as_a_command()
def evaluate(
    run: str | Path,
    overrides: Overrides = (),
    *,
    data: Rows = None,
    base: bool = False,
    checkpoint: int | str | Path | None = None,
    server: str | None = None,
    server_model: str | None = None,
) -> dict[str, float]:
    """Score a run, an export or a model on the Hub, and return what `shardrun eval --json` prints.

    `data` replaces the run's held-out rows, in any form that `train` takes. `base` scores the model that the run began
    from. `checkpoint` is a step or its folder. `server` is the URL of an OpenAI-compatible server to score.
    """
    from shardrun.launcher.python_values import plain_overrides, plain_value
    from shardrun.launcher.results.scoring import open_for_scoring, score_subject

    with TemporaryDirectory(prefix="shardrun-") as scratch:
        subject = open_for_scoring(str(run), plain_overrides(overrides, Path(scratch)))
        rows = plain_value([] if data is None else data, "data.eval", Path(scratch))
        step = None if checkpoint is None else str(checkpoint)
        sources = rows if isinstance(rows, list) else [rows]
        return score_subject(subject, sources, step, base, server, server_model)[0]


@_as_a_command()
def predict(
    run: str | Path,
    inputs: Any,
    *,
    context: str | None = None,
    base: bool = False,
    checkpoint: int | str | Path | None = None,
    max_new_tokens: int | None = None,
    num_beams: int | None = None,
    system: str | None = None,
    tools: str | Path | list[dict[str, Any]] | None = None,
    temperature: float | None = None,
    samples: int = 1,
    trust_remote_code: bool = False,
) -> dict[str, Any] | list[dict[str, Any]]:
    """Predict with a run, an export or a model on the Hub, and return what `shardrun predict --json` prints.

    Returns one dict for one text or one chat (a list of messages). Returns a list for several inputs, for rows as
    `train` takes them, or for a file's `Path`. Each call loads the model. The keywords are the command's options.
    """
    import json

    from shardrun.launcher.python_values import is_table, store_rows
    from shardrun.launcher.results.predicting import Asking, LoadedModel
    from shardrun.launcher.results.subjects import open_subject
    from shardrun.trainer.run.progress import activity, counted

    asked = {"eval.max_new_tokens": max_new_tokens, "eval.num_beams": num_beams}
    asked |= {"model.trust_remote_code": trust_remote_code or None}
    subject = open_subject(str(run), {key: value for key, value in asked.items() if value is not None})
    offered = json.dumps(tools) if isinstance(tools, list) else None if tools is None else str(tools)
    asking = Asking(system, offered, temperature, samples)
    asking.check(subject.job)
    if not (isinstance(inputs, str | Path) or is_table(inputs)):
        inputs = [inputs] if isinstance(inputs, Mapping) else list(inputs)
    first = inputs[0] if isinstance(inputs, list) and inputs else None
    is_one = isinstance(inputs, str) or (isinstance(first, Mapping) and "role" in first)
    step = None if checkpoint is None else str(checkpoint)
    with TemporaryDirectory(prefix="shardrun-") as scratch, subject.as_loaded(step, base) as job:
        model = LoadedModel(job, subject.label_names, asking)
        if not is_one and (is_table(inputs) or isinstance(first, Mapping)):
            inputs = store_rows(inputs, Path(scratch))
        if isinstance(inputs, Path):
            encoded = list(model.from_file(inputs))
        else:
            encoded = [model.encode_input(each, context) for each in ([inputs] if is_one else inputs)]
        model.load()
        with activity("Predicting"):
            answers = list(counted(model.answers(encoded), len(encoded), "rows"))
    return answers[0] if is_one else answers


@_as_a_command()
def export(
    run: str | Path,
    *,
    out: str | Path | None = None,
    merge: bool = False,
    checkpoint: int | str | Path | None = None,
    gguf: str | None = None,
    llama_cpp: str | Path | None = None,
    check: bool = True,
    push: bool = False,
    hub: str | None = None,
    public: bool = False,
    dtype: str | None = None,
) -> Path:
    """Export a run as `shardrun export` does, and return the folder. The keywords are the command's options."""
    from shardrun.launcher.results.exporting import ExportRequest, export_run
    from shardrun.trainer.run.folder import RunFolder

    folder, tools = (Path(path).expanduser() if path else None for path in (out, llama_cpp))
    step = None if checkpoint is None else str(checkpoint)
    request = ExportRequest(folder, merge, step, gguf, tools, check, push, hub, public, dtype)
    return export_run(RunFolder.open(run), request)
