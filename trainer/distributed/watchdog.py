"""A thread in each rank that ends the process when a peer has died or hangs, or the launcher is gone.

The thread uses no collectives, since those are what stop working.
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

from shardrun.trainer.config.launch_environment import LAUNCHER_PID
from shardrun.trainer.distributed.alarm import Alarm
from shardrun.trainer.distributed.flight_recorder import unfinished_collective, write_trace
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.run.failure import Failure, has_failed
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.units import format_duration

_POLL_SECONDS = 0.25
_ANOTHER_FAILED = "Another rank failed."
_WAITING_PLACES = ("torch/distributed/", "torch/autograd/graph.py", "deepspeed/comm/", "torch/cuda/")

log = logging.getLogger(__name__)


def _status(process: psutil.Process) -> str:
    try:
        return process.status() if process.is_running() else psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


class Watchdog:
    """Calls `end` with a `Failure` once the run cannot go on. Creating one is a collective.

    A rank hangs if it has not called `Ranks.beat` for `timeout_seconds`. Its peers are the other ranks on its
    node, which it watches as processes. Failures on other nodes reach one rank of each node as an `Alarm`.
    """

    def __init__(
        self, run: RunFolder, ranks: Ranks, timeout_seconds: float, end: Callable[[Failure], None]
    ) -> None:
        self._run, self._ranks, self._timeout, self._end = run, ranks, timeout_seconds, end
        self._paused, self._done = False, threading.Event()
        self._traced = False
        has_other_nodes = ranks.world_size > ranks.local_world_size
        self._alarm = Alarm(ranks.store) if ranks.store and has_other_nodes else None
        self._peers: dict[int, psutil.Process] = {}
        here = (socket.gethostname(), os.getppid())
        for rank, (place, pid) in enumerate(ranks.all_gather((here, os.getpid()))):
            if place == here and rank != ranks.rank:
                self._peers[rank] = psutil.Process(pid)

    def start(self) -> None:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        if self._alarm and self._ranks.local_rank == 0:
            self._alarm.listen()

    def forget_peers(self) -> None:
        """Stops watching the other ranks. After the last collective, a rank that is gone has simply finished."""
        alarm, self._alarm, self._peers = self._alarm, None, {}
        if alarm and self._ranks.is_main:
            alarm.send("")

    def tell_other_nodes(self) -> None:
        """Makes the ranks of the other nodes end too, once this one's failure is recorded."""
        if self._alarm and not self._alarm.heard:
            self._alarm.send(_ANOTHER_FAILED)

    def stop(self) -> None:
        self._done.set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspends hang detection around work that may take any time without a heartbeat. Every rank must enter it."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._ranks.beat()
            self._paused = before

    def dead_peer(self) -> Failure | None:
        """Reports a rank on this node whose process has ended, if there is one."""
        for rank, peer in self._peers.items():
            if _status(peer) == psutil.STATUS_ZOMBIE:
                message = (
                    f"Rank {rank} died without an error of its own: it was killed, perhaps by the system for "
                    f"lack of memory. Its log is {self._run.rank_log(rank)}."
                )
                return Failure(kind="error", message=message)
        return None

    def _keep_trace(self, stalled: bool) -> None:
        """Writes the flight record when the rank stalls, and deletes it if the rank recovers.

        A stall is half of the timeout, because once one rank reports a hang, the others may be killed at once.
        """
        if stalled == self._traced or self._ranks.world_size == 1:
            return
        self._traced, file = stalled, self._run.collective_trace(self._ranks.rank)
        if stalled:
            write_trace(self._ranks.device, file)
        else:
            with suppress(OSError):
                file.unlink()

    def _hang(self) -> Failure | None:
        idle = 0.0 if self._paused else time.monotonic() - self._ranks.last_beat
        self._keep_trace(stalled=idle > self._timeout / 2)
        if idle < self._timeout:
            return None
        # NCCL's calls return at once, so a healthy rank waits wherever it next reads from the GPU.
        collective, stack = unfinished_collective(self._ranks.device), _main_stack()
        waiting = collective or any(place in stack[-1].filename for place in _WAITING_PLACES)
        if waiting and idle < self._timeout + min(self._timeout, 60):
            return None  # Give the rank that really hangs time to report first.
        since = f"for {format_duration(idle)} (execution.hang_timeout)"
        for rank, peer in self._peers.items():
            if _status(peer) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return Failure(
                    kind="error", message=f"Rank {rank} hangs: its process has been suspended {since}."
                )
        what = "has waited for the others" if waiting else "hangs: it has made no progress"
        message = f"Rank {self._ranks.rank} {what}{f' in {collective}' if collective else ''} {since}."
        if (trace := self._run.collective_trace(self._ranks.rank)).exists():
            message += f" `torchfrtrace {trace.parent}` compares the ranks' last collectives."
        return Failure(kind="error", message=f"{message} Its stack:\n{''.join(stack.format())}")

    def _others_failure(self) -> str | None:
        """Says that another rank has failed, if one has. The shared disk is read only once a peer has ended."""
        if (alarm := self._alarm) and alarm.heard:
            return alarm.heard
        return _ANOTHER_FAILED if self.dead_peer() and has_failed(self._run) else None

    def _watch(self) -> None:
        parent = os.getppid()
        launcher = None
        # Under Slurm, the launcher may be on another node.
        host, _, pid = os.environ.get(LAUNCHER_PID, "").rpartition(":")
        if host == socket.gethostname():
            launcher = psutil.Process(int(pid)) if psutil.pid_exists(int(pid)) else None
            parent = parent if launcher else -1
        failure: Failure | None
        while not self._done.wait(_POLL_SECONDS):
            if os.getppid() != parent or (launcher and _status(launcher) == psutil.STATUS_ZOMBIE):
                failure = Failure(kind="error", message="The process that launched the run was killed.")
            elif message := self._others_failure():
                log.error("%s This one was at:\n%s", message, "".join(_main_stack().format()))
                failure = Failure(kind="error", message=message)
            else:
                failure = self.dead_peer() or self._hang()
            if failure and not self._done.is_set():
                self._end(failure)

    def kill_suspended_peers(self) -> None:
        """Kills the peers that a signal has suspended, since they cannot exit by themselves."""
        for peer in self._peers.values():
            if _status(peer) == psutil.STATUS_STOPPED:
                with suppress(psutil.Error):
                    peer.kill()


def _main_stack() -> traceback.StackSummary:
    return traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0], limit=12)
