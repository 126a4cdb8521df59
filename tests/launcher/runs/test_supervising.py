"""A TERM to every process of a job, as Slurm sends it."""

import os
import signal
import sys
import threading

import psutil
import pytest

from shardrun.launcher.runs.supervising import supervise
from shardrun.trainer.run.folder import RunFolder
from support.runs import free_port, wait_for

SLOW_SAVE = """
import os, pathlib, sys, time
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.stopping import StopRequest
run = RunFolder(pathlib.Path(sys.argv[1]))
stop = StopRequest(run)
stop.listen()
run.update_status(rank_pid=os.getpid())
deadline = time.monotonic() + 30
while not stop.is_made(look_at_file=False):
    assert time.monotonic() < deadline
    time.sleep(0.05)
time.sleep(2.5)
run.update_status(state="stopped")
"""


@pytest.mark.slow
def test_a_save_may_outlast_torchruns_shutdown_timeout(tmp_path, monkeypatch):
    # torch 2.11 has no such variable and always allows 30 s. Here that limit is shortened.
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    run = RunFolder(tmp_path)

    def terminate_all():
        wait_for(lambda: "rank_pid" in run.read_status())
        rank = psutil.Process(run.read_status()["rank_pid"])
        for pid in (rank.ppid(), rank.pid):
            os.kill(pid, signal.SIGTERM)

    threading.Thread(target=terminate_all, daemon=True).start()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", "--no-python", sys.executable, "-c", SLOW_SAVE]
    assert supervise(run, [*command, str(tmp_path)], hang_seconds=600) is None
