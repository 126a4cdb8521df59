"""Running one generated program in a child process, under limits. It guards against accidents, not attacks."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

MEMORY_BYTES = 2**30
OUTPUT_BYTES = 2**20
PROCESSES = 16

# The word is written only if the program runs to its end, so that `exit(0)` passes no test.
_RUNNER = f"""
import os, resource, runpy, sys
word, seconds = sys.stdin.read().split()
limits = dict(AS={MEMORY_BYTES}, FSIZE={OUTPUT_BYTES}, CORE=0, NOFILE=256, CPU=int(seconds))
for name, limit in limits.items():
    try:
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
    except (ValueError, OSError):
        pass
verdict = open("../verdict", "w")
runpy.run_path("../program.py", run_name="__main__")
sys.stdout.flush()
verdict.write(word)
verdict.flush()
os._exit(0)
"""


class ProgramOutcome(NamedTuple):
    """Whether a program ran to its end without an error, and what it printed."""

    passed: bool
    output: str


@cache
def isolation() -> tuple[str, ...]:
    """The command prefix of the strongest `unshare` that this system allows, or () if it allows none.

    It hides the network and, where possible, other processes.
    """
    program, own_user = shutil.which("unshare"), ["--user", "--map-root-user"]
    processes = ["--pid", "--fork", "--kill-child", "--mount-proc"]
    for options in ([*own_user, *processes], processes, own_user, []) if program else ():
        command = (str(program), "--net", *options)
        if subprocess.run([*command, "true"], capture_output=True, check=False).returncode == 0:
            return command
    return ()


def _within_limits(child: psutil.Popen, family: set[psutil.Process]) -> bool:
    """Whether the program's descendants stay within the process and memory limits. Adds them to `family`.

    They are counted here because the system's process limit is per user, and root has none.
    """
    with suppress(psutil.Error):
        living = child.children(recursive=True)
        family.update(living)
        return (
            len(living) <= PROCESSES and sum(process.memory_info().rss for process in living) <= MEMORY_BYTES
        )
    return True


def run_program(source: str, seconds: float) -> ProgramOutcome:
    """Runs Python source in a temporary folder, and kills it and its children after `seconds` or at a limit."""
    with tempfile.TemporaryDirectory(prefix="shardrun-", ignore_cleanup_errors=True) as scratch:
        folder, word = Path(scratch), secrets.token_hex()
        (folder / "work").mkdir()
        (folder / "program.py").write_text(source, encoding="utf-8", errors="replace")
        environment = {"PATH": os.defpath, "HOME": str(folder / "work"), "TMPDIR": str(folder / "work")}
        with (folder / "output").open("wb") as output:
            child = psutil.Popen(
                [*isolation(), sys.executable, "-I", "-X", "utf8", "-c", _RUNNER],
                cwd=folder / "work", env=environment | {"OMP_NUM_THREADS": "1"}, start_new_session=True,
                stdin=subprocess.PIPE, stdout=output, stderr=subprocess.DEVNULL,
            )  # fmt: skip
        family: set[psutil.Process] = set()
        deadline = time.monotonic() + seconds
        try:
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(f"{word} {int(seconds) + 2}".encode())
            while child.poll() is None and time.monotonic() < deadline and _within_limits(child, family):
                with suppress(psutil.TimeoutExpired):
                    child.wait(0.05)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
            child.wait()
        try:
            passed = (folder / "verdict").read_bytes() == word.encode()
            return ProgramOutcome(passed, (folder / "output").read_text(errors="replace"))
        except OSError:
            return ProgramOutcome(False, "")
