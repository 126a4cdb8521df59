"""A thread in each rank that ends it when the run is lost: a peer died or hangs, or the launcher is gone.

It needs no collective, since those are what stop working.
"""

import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from shardrun.trainer.config.failure import Failure, has_failed
from shardrun.trainer.config.launch_environment import LAUNCHER_PID
from shardrun.trainer.config.run_folder import RunFolder
from shardrun.trainer.config.units import format_duration
from shardrun.trainer.ranks import Ranks

_POLL_SECONDS = 0.25
_WAITING_PLACES = ("torch/distributed/", "torch/autograd/graph.py", "deepspeed/comm/", "torch/cuda/")

log = logging.getLogger(__name__)


def _status(process: psutil.Process) -> str:
    try:
        return process.status() if process.is_running() else psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


class Watchdog:
    def __init__(
        self, run: RunFolder, ranks: Ranks, timeout_seconds: float, end: Callable[[Failure], None]
    ) -> None:
        self._run, self._ranks, self._timeout, self._end = run, ranks, timeout_seconds, end
        self._paused, self._done = False, threading.Event()
        self._peers: dict[int, psutil.Process] = {}
        here = (socket.gethostname(), os.getppid())
        for rank, (place, pid) in enumerate(ranks.gather((here, os.getpid()))):
            if place == here and rank != ranks.rank:
                self._peers[rank] = psutil.Process(pid)

    def start(self) -> None:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def forget_peers(self) -> None:
        """After the last collective, a rank that is gone has simply finished."""
        self._peers = {}

    def stop(self) -> None:
        self._done.set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around work that may rightly take any time and shows no progress, on every rank."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._ranks.beat()
            self._paused = before

    def dead_peer(self) -> Failure | None:
        for rank, peer in self._peers.items():
            if _status(peer) == psutil.STATUS_ZOMBIE:
                message = (
                    f"Rank {rank} died without an error of its own: it was killed, perhaps by the system for "
                    f"lack of memory. Its log is {self._run.rank_log(rank)}."
                )
                return Failure(kind="error", message=message)
        return None

    def _hang(self) -> Failure | None:
        idle = time.monotonic() - self._ranks.last_beat
        if self._paused or idle < self._timeout:
            return None
        stack = _main_stack()
        waiting = any(place in stack[-1].filename for place in _WAITING_PLACES)
        if waiting and idle < self._timeout + min(self._timeout, 60):
            return None  # The rank that it waits for should speak first.
        since = f"for {format_duration(idle)} (execution.hang_timeout)"
        for rank, peer in self._peers.items():
            if _status(peer) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return Failure(
                    kind="error", message=f"Rank {rank} hangs: its process has been suspended {since}."
                )
        what = "has waited for the others" if waiting else "hangs: it has made no progress"
        where = "".join(stack.format())
        return Failure(kind="error", message=f"Rank {self._ranks.rank} {what} {since}. Its stack:\n{where}")

    def _watch(self) -> None:
        parent = os.getppid()
        launcher = None
        # Under Slurm, the launcher may be on another node.
        host, _, pid = os.environ.get(LAUNCHER_PID, "").rpartition(":")
        if host == socket.gethostname():
            launcher = psutil.Process(int(pid)) if psutil.pid_exists(int(pid)) else None
            parent = parent if launcher else -1
        while not self._done.wait(_POLL_SECONDS):
            if os.getppid() != parent or (launcher and _status(launcher) == psutil.STATUS_ZOMBIE):
                failure: Failure | None = Failure(
                    kind="error", message="The process that launched the run was killed."
                )
            elif has_failed(self._run):
                log.error("Another rank failed. This one was at:\n%s", "".join(_main_stack().format()))
                failure = Failure(kind="error", message="Another rank failed.")
            else:
                failure = self.dead_peer() or self._hang()
            if failure and not self._done.is_set():
                self._end(failure)

    def kill_suspended_peers(self) -> None:
        """They cannot leave by themselves."""
        for peer in self._peers.values():
            if _status(peer) == psutil.STATUS_STOPPED:
                with suppress(psutil.Error):
                    peer.kill()


def _main_stack() -> traceback.StackSummary:
    return traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0], limit=12)
