"""Runs a sweep as Slurm jobs, with no process on the login node.

Each run of a round is a job of its own, which requeues itself like any submitted run. One small job depends on them
all. It calls `advance`, which queues the next round and another such job. This module imports no torch.
"""

import sys
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from shardrun.launcher.cluster.queueing import queue_run
from shardrun.launcher.runs.claiming import Claim
from shardrun.launcher.runs.status import LIVE, current_status
from shardrun.launcher.sweeps.folder import SweepFolder
from shardrun.launcher.sweeps.rounds import END, next_round, read_standing, step_at, why_short
from shardrun.slurm.commands import SlurmError
from shardrun.slurm.jobs import check_script, submit_script
from shardrun.slurm.partitions import read_partition
from shardrun.slurm.quantities import format_time
from shardrun.slurm.script import log_pattern, render_command
from shardrun.trainer.config.job import Job
from shardrun.trainer.run.files import write_text
from shardrun.trainer.run.stopping import stop_arguments

_SECONDS = 600
_INHERITED = ("reservation", "wckey", "comment", "exclude")


def _queue_next_round(sweep: SweepFolder, after: Sequence[str]) -> str:
    """Queue the job that calls `advance` once the jobs `after` have ended. It asks for a GPU only if it must."""
    slurm, script = Job.model_validate(sweep.read().job).slurm, sweep.path / ".next-round.sbatch"
    partition = read_partition(slurm.partition)
    asked: dict[str, str | bool | None] = {
        "job-name": f"{sweep.path.name}-next",
        "partition": partition.name,
        "account": slurm.account,
        "qos": slurm.qos,
        "ntasks": "1",
        "mem": "512M",
        "time": format_time(min(_SECONDS, partition.max_seconds or _SECONDS)),
        "requeue": True,
        "dependency": ":".join(["afterany", *after]),
        "chdir": str(Path.cwd()),
        "output": log_pattern(str(sweep.slurm_log)),
        "open-mode": "append",
    }
    asked |= {name: slurm.sbatch.get(name) for name in _INHERITED}
    options = {name: value for name, value in asked.items() if value is not None}
    command = [sys.executable, "-m", "shardrun.launcher.sweeps", str(sweep.path)]
    sweep.slurm_log.parent.mkdir(exist_ok=True)
    write_text(script, render_command(options, slurm.setup, command))
    try:
        check_script(script, options)
    except SlurmError:
        options["gres"] = "gpu:1"
        write_text(script, render_command(options, slurm.setup, command))
    return submit_script(script, options)


def _still_queued(sweep: SweepFolder) -> list[str]:
    """Return the ids of the live Slurm jobs, and drop each run whose job ended before it reached its mark."""
    record, live = sweep.read(), []
    for index, share in record.queued.items():
        run = sweep.run(index)
        if read_standing(run, index, record.metric).is_finished:
            continue
        if (status := current_status(run))["state"] in LIVE and status.get("slurm_job_id"):
            live.append(status["slurm_job_id"])
        elif not read_standing(run, index, record.metric).has_reached(Fraction(share)):
            sweep.give_up(index, why_short(status))
    return live


def advance(sweep: SweepFolder) -> None:
    """Queue the next round, if any, or raise `UserError` if Slurm refuses. The caller must hold the sweep's lock."""
    if sweep.stop_file.exists():
        return
    if not (jobs := _still_queued(sweep)):
        current = next_round(sweep)
        sweep.update(queued=dict.fromkeys(current.pending, str(current.share)))
        for run in map(sweep.run, current.pending):
            step = step_at(current.share, run.read_status()["total_steps"]) if current.share < END else None
            with Claim(run):
                jobs.append(queue_run(run, *stop_arguments(step, with_score=True)))
        if jobs:
            print(f"{current}, as Slurm job{'s' if len(jobs) > 1 else ''} {', '.join(jobs)}", file=sys.stderr)
    sweep.update(slurm_job_id=_queue_next_round(sweep, jobs) if jobs else None)
