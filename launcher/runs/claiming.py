"""The launcher's lock on a run folder, which `train`, `submit` and each start of a Slurm job take."""

from contextlib import ExitStack
from typing import Self

from shardrun.launcher.runs.restarting import clear_run
from shardrun.launcher.runs.submitted import refuse_if_submitted
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.locks import take_lock


class Claim(ExitStack):
    """A context manager that keeps other runs out of a run folder.

    An existing folder is locked on entry. A new one is created and locked only by `take`, so that a job which
    is refused leaves no folder behind.
    """

    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        self._run, self._held = run, False

    def __enter__(self) -> Self:
        if self._run.path.is_dir():
            self.take()
        return self

    def take(self, clear: bool = False) -> None:
        """Lock the folder, or raise `UserError` if a run or a Slurm job is using it. `clear` deletes its old run."""
        if not self._held:
            with ExitStack() as attempt:
                attempt.callback(take_lock(self._run, "launcher").release)
                refuse_if_submitted(self._run)
                take_lock(self._run, "ranks").release()
                self.push(attempt.pop_all())
            self._held = True
        if clear:
            clear_run(self._run)
