"""The stages that show whether training on this machine gives the right result."""

import os
import re
import sys
from importlib.util import find_spec

from .stage import SCRIPTS, SHARDRUN, Stage, require

# A line of `pytest --verbose`, with or without xdist, which puts the outcome first.
_TEST = re.compile(r"test_gpu\.py::(\S+)")
_OUTCOME = re.compile(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b")
_CORES_PER_TEST = 3
_MOST_TESTS_AT_ONCE = 6


def run_doctor(stage: Stage) -> None:
    """Write one row for each line of `shardrun doctor --train`."""
    stage.header("check", "result", "detail")
    with stage.attempt("`shardrun doctor --train`"):
        for line in stage.lines([*SHARDRUN, "doctor", "--train"]):
            state, name, detail = [*line.split(maxsplit=2), "", "", ""][:3]
            if state in ("ok", "warning", "failed"):
                stage.row(name, state, detail)
            elif line.strip():  # The remedy for the line before.
                stage.row("", line.strip())


def run_tests(stage: Stage) -> None:
    """Write one row for each test in tests/test_gpu.py. Several run at once, since imports take most of the time."""
    stage.header("test", "result")
    with stage.attempt("pytest"):
        require("pytest")
        command = [sys.executable, "-m", "pytest", "--verbose", SCRIPTS.parent / "tests" / "test_gpu.py"]
        workers = min((os.cpu_count() or 1) // _CORES_PER_TEST, _MOST_TESTS_AT_ONCE)
        if workers > 1 and find_spec("xdist"):
            command += ["--numprocesses", workers]
        for line in stage.lines([*command, "-rN", "--color=no"]):
            if (test := _TEST.search(line)) and (outcome := _OUTCOME.search(line)):
                stage.row(f"`{test[1]}`", outcome[1].lower())
