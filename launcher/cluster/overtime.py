"""Kills ranks that outlast a Slurm job's time limit, so that the batch script survives to requeue the job.

At the limit Slurm sends TERM to every process and, 30 s later by default, kills them all. The ranks take TERM as a
request to save and the script waits for them, so a rank that hangs or saves too slowly would get the script killed.
"""

import os
import threading
import time
from contextlib import suppress

import psutil

from shardrun.slurm.script import END_VARIABLE

OVERTIME_SECONDS = 15.0


def kill_in_overtime(launcher: psutil.Process, terminated: threading.Event) -> None:
    """Wait for a TERM, the time limit and `OVERTIME_SECONDS` more, then kill the launcher and its ranks.

    Run it in a daemon thread. A TERM before the limit, as on preemption, leaves the ranks all of their grace time.
    """
    if not (limit := os.environ.get(END_VARIABLE, "")).isdigit():  # The job has no time limit.
        return
    terminated.wait()
    time.sleep(max(int(limit) - time.time(), 0) + OVERTIME_SECONDS)
    with suppress(psutil.NoSuchProcess):
        for process in [*launcher.children(recursive=True), launcher]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
