"""The launcher's hold on a run folder, for `train`, `submit` and a Slurm job's start alike."""

from contextlib import ExitStack
from typing import Self

from shardrun.launcher.slurm_runs import refuse_if_submitted
from shardrun.trainer.config.locks import take_lock
from shardrun.trainer.config.run_folder import RunFolder


class Claim(ExitStack):
    """A folder that exists is held from the start. A new one waits for `take`, so a refusal leaves none."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        self._run, self._held = run, False

    def __enter__(self) -> Self:
        if self._run.path.is_dir():
            self.take()
        return self

    def take(self, clear: bool = False) -> None:
        if not self._held:
            with ExitStack() as attempt:
                attempt.callback(take_lock(self._run, "launcher").release)
                refuse_if_submitted(self._run)
                take_lock(self._run, "ranks").release()
                self.push(attempt.pop_all())
            self._held = True
        if clear:
            self._run.clear()
