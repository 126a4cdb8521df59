"""Running the launch command: passing on requests to stop, and leaving no process behind."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from shardrun.trainer.config.failure import Failure, clear_failure, has_failed, read_failure, report_failure
from shardrun.trainer.config.launch_environment import LAUNCHER_PID
from shardrun.trainer.config.run_folder import RunFolder

_POLL_SECONDS = 0.2
_SECONDS_TO_LEAVE = 5
_LOG_LINES_SHOWN = 15


@contextmanager
def _stop_signals(run: RunFolder) -> Iterator[list[int]]:
    """The first asks the ranks to save. Yields the signals received so far."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        received.append(number)
        run.stop_file.touch()
        if len(received) == 1:
            with suppress(OSError):
                os.write(2, b"\nSaving at the end of this step. Press Ctrl-C again to quit without saving.\n")

    in_main_thread = threading.current_thread() is threading.main_thread()
    # Under nohup a hang-up is ignored, and stays so.
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    numbers = [signal.SIGINT, signal.SIGTERM, *hang_up] if in_main_thread else []
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def ranks_environment() -> dict[str, str]:
    environment = dict(os.environ)
    environment[LAUNCHER_PID] = f"{socket.gethostname()}:{os.getpid()}"
    # DeepSpeed looks for ninja on the path, which need not hold this environment's programs.
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment.get('PATH', '')}"
    environment.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")  # A large model's save is slow.
    return environment


def _tail(file: Path) -> str:
    lines = file.read_text(errors="replace").strip().splitlines() if file.exists() else []
    return "\n".join(lines[-_LOG_LINES_SHOWN:])


def unexplained(run: RunFolder, log: Path, seen_running: bool) -> str:
    if seen_running:
        return (
            "Rank 0 died without an error of its own: it was killed, perhaps by the system for lack of memory. "
            f"The end of {run.rank_log(0)}:\n{_tail(run.rank_log(0))}"
        )
    tails = (f"The end of {file}:\n{_tail(file)}" for file in (run.rank_log(0), log) if _tail(file))
    return "\n".join(["The ranks ended before they had begun.", *tails])


def _is_suspended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _watch(run: RunFolder, child: psutil.Popen, family: set[psutil.Process], hang_seconds: float) -> None:
    """Until the child ends, or has to be ended."""
    healthy_at = awake_at = time.monotonic()
    with _stop_signals(run) as signals:
        while child.poll() is None:
            with suppress(psutil.Error):
                family.update(child.children(recursive=True))
            family.difference_update([process for process in family if not process.is_running()])
            now = time.monotonic()
            healthy_at = healthy_at if has_failed(run) else now
            awake_at = awake_at if any(map(_is_suspended, family)) else now
            if signals.count(signal.SIGINT) > 1:
                report_failure(run, Failure(kind="error", message="Quit without saving."))
                return
            # Where there are other ranks, they will have said which one it is by then.
            if now - awake_at > 2 * hang_seconds + _SECONDS_TO_LEAVE:
                report_failure(run, Failure(kind="error", message="Rank 0 hangs: its process is suspended."))
                return
            if now - healthy_at > _SECONDS_TO_LEAVE:
                return
            with suppress(psutil.TimeoutExpired):
                child.wait(_POLL_SECONDS)


def supervise(run: RunFolder, command: list[str], hang_seconds: float) -> Failure | None:
    """Returns why the ranks failed, or None if they finished or stopped in good order."""
    clear_failure(run)
    run.update_status(
        state="running", stage="starting", error=None, host=socket.gethostname(), pid=os.getpid()
    )
    run.logs.mkdir(exist_ok=True)
    log = run.logs / "launch.log"
    print(f"$ {shlex.join(command)}", flush=True)
    with log.open("ab") as errors:
        # In a session of its own, so that Ctrl-C reaches us alone: Accelerate would not wait for a save.
        child = psutil.Popen(
            command, env=ranks_environment(), stdin=subprocess.DEVNULL, stderr=errors, start_new_session=True
        )
    family: set[psutil.Process] = {child}
    try:
        _watch(run, child, family, hang_seconds)
    finally:
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        child.wait()
    status = run.read_status()
    if status["state"] in ("finished", "stopped"):
        return None
    failure = read_failure(run)
    if failure is None:
        failure = Failure(kind="error", message=unexplained(run, log, status["pid"] != os.getpid()))
        report_failure(run, failure)
    with suppress(OSError):
        run.update_status(state="failed", error=failure.message)
    return failure
