"""`shardrun status` and `stop` for a sweep's folder."""

import shlex
from typing import Any

from shardrun.launcher.runs.status import LIVE, Status, current_status, pause_between_polls, stop_run
from shardrun.launcher.sweeps.folder import SweepFolder, SweepRecord
from shardrun.launcher.sweeps.grid import as_text, as_words, run_name
from shardrun.launcher.sweeps.rounds import END, Standing, choose_round, ranked, read_standings
from shardrun.slurm.commands import SlurmError
from shardrun.slurm.jobs import cancel_job, job_state
from shardrun.trainer.util.text_table import format_table, visible


def _entry(sweep: SweepFolder, record: SweepRecord, standing: Standing) -> dict[str, Any]:
    run, failure = sweep.run(standing.index), record.failures.get(standing.index)
    status = current_status(run)
    state = status["state"] if run.status_file.exists() else "not started"
    return {
        "output": str(run.path),
        "overrides": record.overrides[standing.index],
        "score": standing.score,
        "state": "failed" if failure and state not in (*LIVE, "finished") else state,
        "step": status["step"],
        "total_steps": status["total_steps"],
        "error": failure or status.get("error"),
    }


def _has_next_round_job(record: SweepRecord) -> bool:
    try:
        job = job_state(record.slurm_job_id) if record.slurm_job_id else None
    except SlurmError:  # Then the record has to be trusted.
        return True
    return bool(job and job.alive)


def sweep_status(sweep: SweepFolder) -> Status:
    """Return what `sweep --json` and `status --json` print. `best` is None until the sweep has finished."""
    record, is_held = sweep.read(), sweep.lock().is_held()
    is_queued = _has_next_round_job(record)
    standings = read_standings(sweep, record)
    runs = [_entry(sweep, record, standing) for standing in standings]
    current = choose_round(standings, record.failures, record.greater_is_better, record.stops_early)
    is_over = not current.pending
    winners = ranked(standings, END, record.greater_is_better) if is_over else []
    states, error = {run["state"] for run in runs}, record.error
    if winners:
        state, error = "finished", None
    elif is_over:
        state, error = "failed", f"No run finished with a finite {record.metric}."
    elif is_held or "running" in states:
        state = "running"
    elif is_queued or "queued" in states:
        state = "queued"
    elif sweep.read().slurm_job_id != record.slurm_job_id:  # One round's job has just made way for the next.
        return sweep_status(sweep)
    elif sweep.stop_file.exists():
        state = "stopped"
    else:
        state = "failed"
        ended = (
            f"Its Slurm job ended early: see {sweep.slurm_log}." if record.slurm_job_id else "It was killed."
        )
        error = f"{error or ended} Run it again to resume."
    best = runs[winners[0].index] if winners else None
    return {
        "state": state,
        "output": str(sweep.path),
        "metric": record.metric,
        "error": error,
        "runs": runs,
        "best": best,
    }


def describe_sweep(sweep: SweepFolder, status: Status) -> str:
    keys = list(status["runs"][0]["overrides"])
    rows, errors = [["run", *keys, "state", "step", status["metric"]]], []
    for index, run in enumerate(status["runs"]):
        values = [as_text(run["overrides"][key])[:40] for key in keys]
        step = f"{run['step']}/{run['total_steps']}" if run["total_steps"] else ""
        score = "" if run["score"] is None else f"{run['score']:.4g}"
        rows.append([run_name(index), *values, run["state"], step, score])
        if run["state"] == "failed" and run["error"]:
            errors.append(f"{run_name(index)}: {run['error'].splitlines()[0]}")
    lines = [f"{sweep.path.name}: {status['state']}", format_table(rows), *errors]
    if best := status["best"]:
        lines.append(f"The best is {as_words(best['overrides'])}, in {best['output']}")
    elif status["state"] in LIVE:
        lines += [f"  shardrun {command} {shlex.quote(str(sweep.path))}" for command in ("status", "stop")]
    else:
        lines.append(f"error: {status['error']}" if status["error"] else "Run it again to resume.")
    return visible("\n".join(lines))


def stop_sweep(sweep: SweepFolder, wait: bool) -> Status:
    """Ask the sweep to start no more runs, and each live one to save and stop. With `wait`, return once they have."""
    status = sweep_status(sweep)
    while status["state"] in LIVE:
        sweep.stop_file.touch()
        if _has_next_round_job(record := sweep.read()) and not sweep.lock().is_held():
            cancel_job(str(record.slurm_job_id))
        for run in sweep.runs():
            stop_run(run, wait=False)
        status = sweep_status(sweep)
        if not wait:
            break
        if status["state"] in LIVE:
            pause_between_polls(record.slurm_job_id)
    return status
