"""Which ranks are killed after a TERM. The cluster's tests show that the job is then requeued."""

import subprocess
import threading
import time

import psutil
import pytest

from shardrun.launcher.cluster import overtime
from shardrun.slurm.script import END_VARIABLE


@pytest.mark.parametrize(
    ("seconds_left", "term", "killed"),
    [(-5, True, True), (600, True, False), (-5, False, False)],
    ids=["at the limit", "preempted", "with a limit that was extended"],
)
def test_ranks_are_killed_only_after_both_a_term_and_the_limit(monkeypatch, seconds_left, term, killed):
    monkeypatch.setenv(END_VARIABLE, str(int(time.time()) + seconds_left))
    monkeypatch.setattr(overtime, "OVERTIME_SECONDS", 0.1)
    launcher = psutil.Popen(["bash", "-c", "sleep 5 & echo $!; wait"], stdout=subprocess.PIPE)
    rank, terminated = psutil.Process(int(launcher.stdout.readline())), threading.Event()
    killer = threading.Thread(target=overtime.kill_in_overtime, args=(launcher, terminated), daemon=True)
    killer.start()
    if term:
        terminated.set()
    killer.join(0.5)
    time.sleep(0.1)
    ended = [not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in (launcher, rank)]
    assert ended == [killed, killed]
