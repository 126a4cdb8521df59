"""The run folder: where each file is, and the reading and writing of its small files."""

import json
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.config.yaml_text import dump_yaml

FORMAT_VERSION = 1

_JOB_HEADER = "# Written by shardrun: the job of this run, with its defaults filled in.\n"
# All that a run writes, but for its logs and locks.
_CONTENTS = (
    "job.yaml", "plan.json", "accelerate.yaml", "deepspeed.json", "job.sbatch", "status.json", "metrics.jsonl",
    "fallback.json", "trackers.json", "report.html", "checkpoints", "final", "tensorboard", "evaluations",
    "eval_results.json", "test_results.json", "eval_predictions.jsonl", "test_predictions.jsonl",
)  # fmt: skip


def write_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def to_json(values: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and the infinities become null."""
    finite = json.loads(json.dumps(values), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent, ensure_ascii=False)


def write_json(path: Path, values: Any) -> None:
    write_text(path, to_json(values, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """An absent file has no keys."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it or delete it.") from None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, job: Job) -> "RunFolder":
        return cls(Path(job.output))

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        """A folder that must already hold a run."""
        run = cls(Path(path).expanduser().absolute())
        if not run.job_file.is_file():
            raise UserError(
                f"{path} is not a run folder: it has no job.yaml. Give the job's `output` folder."
            )
        return run

    @property
    def job_file(self) -> Path:
        return self.path / "job.yaml"

    @property
    def plan_file(self) -> Path:
        return self.path / "plan.json"

    @property
    def accelerate_file(self) -> Path:
        return self.path / "accelerate.yaml"

    @property
    def deepspeed_file(self) -> Path:
        return self.path / "deepspeed.json"

    @property
    def sbatch_file(self) -> Path:
        return self.path / "job.sbatch"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def stop_file(self) -> Path:
        """While it exists, the ranks save at the end of the step and exit."""
        return self.path / "STOP"

    @property
    def fallback_file(self) -> Path:
        """The `execution` values that this run went on with after it ran out of memory."""
        return self.path / "fallback.json"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def final(self) -> Path:
        return self.path / "final"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def check_is_ours(self) -> None:
        """A run may share a folder with other files, as long as it would overwrite none of them."""
        if self.path.is_file():
            raise UserError(f"output: {self.path} is a file. Give a folder.")
        written = self.job_file.is_file() and self.job_file.read_bytes().startswith(_JOB_HEADER.encode())
        if written or "format" in self.read_status():
            return
        for name in _CONTENTS:
            if (self.path / name).exists():
                raise UserError(
                    f"output: a run would overwrite {self.path / name}. Set `output` to a new folder."
                )

    def clear(self) -> None:
        """Deletes the run, and nothing else in its folder."""
        # The job goes last: it is what marks the rest as ours, should this be cut short.
        for path in [
            *self.logs.glob("rank-*.log"),
            self.logs / "launch.log",
            *(self.path / name for name in reversed(_CONTENTS)),
        ]:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

    def read_job(self) -> Job:
        """The folder may have been moved since the job was written."""
        return load_job(self.job_file, {"output": str(self.path)})

    def write_job(self, job: Job) -> None:
        write_text(self.job_file, _JOB_HEADER + dump_yaml(job.to_dict()))

    def read_plan(self) -> Plan | None:
        try:
            return Plan.model_validate(read_json(self.plan_file))
        except ValidationError:
            return None

    def write_plan(self, plan: Plan) -> None:
        write_json(self.plan_file, plan.model_dump(mode="json"))

    def read_status(self) -> dict[str, Any]:
        return read_json(self.status_file)

    def update_status(self, **changes: Any) -> None:
        status = self.read_status() | changes | {"format": FORMAT_VERSION, "updated": round(time.time(), 3)}
        write_json(self.status_file, status)

    def record(self, event: str, **values: Any) -> None:
        line = to_json({"event": event, **values, "time": round(time.time(), 3)})
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def events(self, kind: str | None = None) -> list[dict[str, Any]]:
        if not self.metrics_file.exists():
            return []
        events = []
        for line in self.metrics_file.read_bytes().splitlines():
            try:
                events.append(json.loads(line))
            except ValueError:
                continue  # A kill or a full disk can cut the last line short.
        return [event for event in events if kind in (None, event["event"])]

    def evaluations(self) -> dict[int, dict[str, float]]:
        """The scores, by step."""
        return {
            event["step"]: {
                name: value for name, value in event.items() if name not in ("event", "step", "time")
            }
            for event in self.events("eval")
        }

    def rewind(self, step: int) -> None:
        """Forgets the steps and scores after `step`, which a resumed run is about to do again."""
        kept = [
            e for e in self.events() if e["event"] not in ("step", "eval") or (step and e["step"] <= step)
        ]
        write_text(self.metrics_file, "".join(to_json(event) + "\n" for event in kept))
