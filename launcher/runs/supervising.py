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

from shardrun.trainer.config.launch_environment import LAUNCHER_PID
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.run.disk import write_problem
from shardrun.trainer.run.failure import (
    Failure,
    clear_failure,
    has_failed,
    read_failure,
    report_failure,
    unwritable,
)
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.text_table import visible

_POLL_SECONDS = 0.2
_SECONDS_TO_LEAVE = 5
_LOG_LINES_SHOWN = 15


@contextmanager
def stop_signals(stop_file: Path) -> Iterator[list[int]]:
    """Turn SIGINT, SIGTERM and SIGHUP into a request to save and stop. Yields the signals received so far."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        received.append(number)
        with suppress(OSError):  # On a disk that is full, the ranks are about to end by themselves.
            stop_file.touch()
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


def ranks_environment(plan: Plan | None = None) -> dict[str, str]:
    environment = dict(os.environ)
    environment[LAUNCHER_PID] = f"{socket.gethostname()}:{os.getpid()}"
    # DeepSpeed looks for ninja on the path, which need not hold this environment's programs.
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment.get('PATH', '')}"
    environment.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")  # A large model's save is slow.
    if plan and plan.device == "cpu":
        # Or DeepSpeed, which `accelerate launch` imports, warns that it found no GPU.
        environment.setdefault("DS_ACCELERATOR", "cpu")
    return environment


def start_shielded(command: list[str], **options: Any) -> psutil.Popen:
    """Starts the command with TERM blocked. Its ranks unblock it, and take it as a request to save.

    Slurm sends TERM to every process of a job. `accelerate launch` would answer by dying at once or, with
    several ranks, by killing them after a time that torch 2.11 fixes at 30 s: too short for a large save.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return psutil.Popen(command, stdin=subprocess.DEVNULL, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _tail(file: Path) -> str:
    lines = file.read_text(errors="replace").strip().splitlines() if file.exists() else []
    return "\n".join(lines[-_LOG_LINES_SHOWN:])


def describe_silent_failure(run: RunFolder, log: Path, seen_running: bool) -> str:
    """Build the error message for ranks that ended without reporting a failure, from the ends of their logs."""
    if problem := write_problem(run.path):  # Then they could not report anything.
        return unwritable(run.path, problem).message
    if seen_running:
        return (
            "Rank 0 died without an error of its own: it was killed, perhaps by the system for lack of memory. "
            f"The end of {run.rank_log(0)}:\n{_tail(run.rank_log(0))}"
        )
    tails = (f"The end of {file}:\n{_tail(file)}" for file in (run.rank_log(0), log) if _tail(file))
    return "\n".join(["The ranks exited during start-up.", *tails])


def _is_suspended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _watch(run: RunFolder, child: psutil.Popen, processes: set[psutil.Process], hang_seconds: float) -> None:
    """Wait until the child exits or has to be killed, and keep `processes` up to date with its descendants.

    It has to be killed after a second Ctrl-C, when a process stays suspended, or when it lingers after a failure.
    """
    healthy_at = awake_at = time.monotonic()
    with stop_signals(run.stop_file) as signals:
        while child.poll() is None:
            with suppress(psutil.Error):
                processes.update(child.children(recursive=True))
            processes.difference_update([process for process in processes if not process.is_running()])
            now = time.monotonic()
            healthy_at = healthy_at if has_failed(run) else now
            awake_at = awake_at if any(map(_is_suspended, processes)) else now
            if signals.count(signal.SIGINT) > 1:
                report_failure(run, Failure(kind="error", message="Quit without saving."))
                return
            # If there are other ranks, they will have reported which rank hangs by then.
            if now - awake_at > 2 * hang_seconds + _SECONDS_TO_LEAVE:
                report_failure(run, Failure(kind="error", message="Rank 0 hangs: its process is suspended."))
                return
            if now - healthy_at > _SECONDS_TO_LEAVE:
                return
            with suppress(psutil.TimeoutExpired):
                child.wait(_POLL_SECONDS)


def supervise(run: RunFolder, command: list[str], hang_seconds: float, quiet: bool = False) -> Failure | None:
    """Run the launch command to its end, and kill any process that it leaves behind.

    Returns why the ranks failed, or None if they finished or stopped cleanly. If `quiet`, they write only to logs.
    """
    clear_failure(run)
    run.update_status(
        state="running", stage="starting", error=None, host=socket.gethostname(), pid=os.getpid()
    )
    run.logs.mkdir(exist_ok=True)
    log = run.logs / "launch.log"
    with log.open("ab") as errors:
        line, screen = f"$ {visible(shlex.join(command))}", subprocess.DEVNULL if quiet else None
        if quiet:
            os.write(errors.fileno(), os.fsencode(line + "\n"))
        else:
            print(line, flush=True)
        # In a session of its own, so that Ctrl-C reaches us alone: Accelerate would not wait for a save.
        child = start_shielded(
            command,
            env=ranks_environment(run.read_plan()),
            stdout=screen,
            stderr=errors,
            start_new_session=True,
        )
    processes: set[psutil.Process] = {child}
    try:
        _watch(run, child, processes, hang_seconds)
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        child.wait()
    status = run.read_status()
    if status.get("state") in ("finished", "stopped"):
        return None
    failure = read_failure(run)
    if failure is None:
        failure = Failure(
            kind="error", message=describe_silent_failure(run, log, status.get("pid") != os.getpid())
        )
        report_failure(run, failure)
    with suppress(OSError):
        run.update_status(state="failed", error=failure.message)
    return failure
