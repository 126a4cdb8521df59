"""Decides when a Slurm job must stop training, so that it has saved before its time limit.

Slurm's warning signal is fixed at submission, often from an estimate, and stays the same through every requeue. So
`keep_time` watches the measured steps and saves, and times the stop itself if Slurm's warning is too early or late.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from shardrun.launcher.cluster.requeueing import read_record, write_record
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.planning.memory.saving import checkpoint_bytes
from shardrun.trainer.run.events import Event
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.units import format_duration, parse_duration

TIMES_VARIABLE = "SHARDRUN_JOB_TIMES"
"""Set by `job.sbatch`: the allocation's start and end in Unix time, and the seconds of Slurm's own warning."""

# The assumed speed at which one node writes to a busy shared file system.
_SAVE_BYTES_PER_SECOND = 200e6
_SPARE_SECONDS = 60
_LONGEST_WARNING_SECONDS = 65535
# Slurm may send its warning this much early, so a smaller difference is not worth acting on.
_SLURMS_PRECISION_SECONDS = 60
_LOOK_EVERY_SECONDS = 30.0


def _step_and_save(job: Job, plan: Plan, events: list[Event]) -> tuple[float, float]:
    """Return the seconds of the slowest recent step and save. Each is estimated until one has been measured."""

    def slowest(kind: str, estimate: float) -> float:
        return max([event["seconds"] for event in events if event["event"] == kind][-20:], default=estimate)

    writing = checkpoint_bytes(job, plan.parameters.trainable) / (_SAVE_BYTES_PER_SECOND * plan.nodes)
    return slowest("step", 2 * (plan.rough_step_seconds or 0)), slowest("save", writing)


def _with_margin(step: float, save: float, plan: Plan, limit: float) -> int:
    # A stop first waits for any save in flight.
    needed = min(step + save * (1 + plan.background_saves), limit / 2)
    return math.ceil(min(1.5 * needed + _SPARE_SECONDS, max(limit / 6, needed), _LONGEST_WARNING_SECONDS))


def warning_seconds(job: Job, plan: Plan, limit: int | None) -> int:
    """Return how many seconds before the time limit Slurm should signal the job to save.

    `auto` is 1.5 x (a step + a save) + a minute, or less under a short limit. A background save counts twice.
    """
    asked = job.slurm.warning
    if asked != "auto":
        seconds = asked if isinstance(asked, int) else math.ceil(parse_duration(asked))
        if seconds >= min(limit or math.inf, _LONGEST_WARNING_SECONDS):
            raise UserError(f"slurm.warning={asked} leaves no time to train. Lower it, or raise slurm.time.")
        return seconds
    step, save = _step_and_save(job, plan, RunFolder.of(job).events())
    if limit and step + save > limit / 2:
        raise UserError(
            f"A step and a save of this model may take {format_duration(step + save)}, too much of a time limit "
            f"of {format_duration(limit)}. Raise slurm.time, or set slurm.warning if you know them to be faster."
        )
    return _with_margin(step, save, plan, limit or math.inf)


def keep_time(
    run: RunFolder, plan: Plan, times: str, ended: threading.Event, say: Callable[[str], None]
) -> None:
    """Stop the ranks in time for the limit, if their measured saves show that Slurm's warning is too early or late.

    `times` is the value of `TIMES_VARIABLE`. Returns once it has asked for the stop, or `ended` is set. When it takes
    over the timing, it writes that to the `RequeueRecord`, and the batch script then ignores Slurm's warning.
    """
    try:
        start, end, slurms = map(int, times.split())
    except ValueError:  # There is no time limit, or `squeue` did not answer.
        return
    job, own, pause = run.read_job(), None, 0.0
    while not ended.wait(pause):
        with suppress(UserError, OSError):  # If the disk fails for a moment, the last figure stands.
            events, record = run.events(), read_record(run)
            measured = _with_margin(*_step_and_save(job, plan, events), plan, end - start)
            has_saved = any(event["event"] == "save" for event in events)
            if record.timed_allocation == f"{start} {end}":
                own = measured
            elif has_saved and abs(measured - slurms) > _SLURMS_PRECISION_SECONDS:
                write_record(run, record.model_copy(update={"timed_allocation": f"{start} {end}"}))
                own = measured
                say(f"By its measured saves, the run stops {format_duration(own)} before the time limit.")
        pause = _LOOK_EVERY_SECONDS if own is None else min(_LOOK_EVERY_SECONDS, end - own - time.time())
        if pause <= 0:
            write_record(run, read_record(run).model_copy(update={"warned": True}))
            run.stop_file.touch()
            return
