"""Starting and talking to the `node` processes: one on this machine, or one on each node of an allocation."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from shardrun.launcher.diagnostics import node
from shardrun.launcher.runs.generated_files import free_port
from shardrun.launcher.runs.supervising import ranks_environment
from shardrun.slurm.allocation import Allocation
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError

_SECONDS_TO_LEAVE = 10


class NodeProcesses:
    """Runs ranks on request. The processes start at once, and import the libraries in the background."""

    def __init__(self, allocation: Allocation | None, device_kind: str, log: Path) -> None:
        self._allocation, self._log = allocation, log
        self._address = allocation.main_address() if allocation else "127.0.0.1"
        command = [sys.executable, "-m", node.__name__, device_kind]
        with log.open("ab") as errors:
            # srun gives each of its tasks all of the standard input.
            self._process = subprocess.Popen(
                [*allocation.srun(), *command, "srun"] if allocation else command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=ranks_environment() | {"OMP_NUM_THREADS": "1"},
            )

    def run_ranks(self, run: RunFolder, seconds: float, stop_at_step: int | None) -> None:
        """Run a run folder's ranks, and return when they have ended on every node. The folder holds the outcome."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        port = self._allocation.port if self._allocation else free_port()
        run.logs.mkdir(exist_ok=True)
        with suppress(BrokenPipeError):
            start = node.RankLaunch(str(run.path), self._address, port, seconds, stop_at_step)
            print(json.dumps(start), file=requests, flush=True)
        waiting = self._allocation.nodes if self._allocation else 1
        while waiting:
            if not (line := answers.readline()):
                said = "\n".join(self._log.read_text(errors="replace").strip().splitlines()[-5:])
                raise UserError(
                    f"The process that starts the ranks has ended. The end of {self._log}:\n{said}"
                )
            waiting -= node.DONE in line

    def close(self) -> None:
        try:
            self._process.communicate(timeout=_SECONDS_TO_LEAVE)
        except subprocess.TimeoutExpired:
            self._process.terminate()
            self._process.wait()
