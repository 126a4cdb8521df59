"""A sweep's folder: its record, its lock, its stop file and its runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from shardrun.launcher.sweeps.grid import run_name
from shardrun.trainer.run.file_lock import FileLock
from shardrun.trainer.run.files import damaged_file, read_json, write_json
from shardrun.trainer.run.folder import SWEEP_FILE, RunFolder
from shardrun.trainer.util.errors import UserError

FORMAT_VERSION = 1


class SweepRecord(BaseModel):
    """The sweep's own state. Each run's progress is in that run's folder."""

    format: int = FORMAT_VERSION
    job: dict[str, Any]
    """The first run's job, which distinguishes a resume from a different sweep in the same folder."""
    overrides: list[dict[str, Any]] = Field(min_length=1)
    """The swept keys' values, for each run."""
    metric: str
    greater_is_better: bool
    stops_early: bool
    failures: dict[int, str] = {}
    """The reason why each failed run was dropped, by its index. The next `shardrun sweep` tries them again."""
    queued: dict[int, str] = {}
    """The runs of the latest Slurm round, each with the fraction of its steps that it has to reach."""
    slurm_job_id: str | None = None
    """The Slurm job that will start the next round."""
    error: str | None = None
    """Why the next round could not be queued."""


@dataclass(frozen=True)
class SweepFolder:
    """The paths of a sweep's files, with access to its record."""

    path: Path

    @classmethod
    def at(cls, path: str | Path) -> "SweepFolder | None":
        """Return the sweep in this folder, or None if it holds none."""
        sweep = cls(Path(path).expanduser().absolute())
        return sweep if sweep.record_file.is_file() else None

    @property
    def record_file(self) -> Path:
        return self.path / SWEEP_FILE

    @property
    def stop_file(self) -> Path:
        """The file that asks the sweep to stop its runs and start no more."""
        return self.path / ".stop-sweep"

    @property
    def slurm_log(self) -> Path:
        return self.path / "logs" / "next-round.log"

    def lock(self) -> FileLock:
        """Return the lock that the process starting the runs holds. Only that process changes the record."""
        return FileLock(self.path / ".sweep.lock")

    def run(self, index: int) -> RunFolder:
        return RunFolder(self.path / run_name(index))

    def runs(self) -> list[RunFolder]:
        """Return the runs whose folders already exist."""
        runs = map(self.run, range(len(self.read().overrides)))
        return [run for run in runs if run.job_file.is_file()]

    def read(self) -> SweepRecord:
        try:
            record = SweepRecord.model_validate(read_json(self.record_file))
        except ValidationError as error:
            raise damaged_file(self.record_file, f"{error.errors()[0]['loc'][0]} has a wrong value") from None
        if record.format > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer shardrun. Upgrade to open it.")
        return record

    def write(self, record: SweepRecord) -> None:
        write_json(self.record_file, record.model_dump(mode="json"))

    def update(self, **changes: Any) -> None:
        self.write(self.read().model_copy(update=changes))

    def give_up(self, index: int, reason: str) -> None:
        """Record a run as failed, so that the sweep continues without it."""
        self.update(failures=self.read().failures | {index: reason})
