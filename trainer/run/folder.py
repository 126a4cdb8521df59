"""The run folder: where each file is, and the reading and writing of its small files."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import RUN_RECORD_FILE, STORED_JOB_HEADER, load_job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.run import migrations, ownership
from shardrun.trainer.run.events import Event, read_log
from shardrun.trainer.run.file_lock import FileLock
from shardrun.trainer.run.files import (
    damaged_file,
    discard,
    draft_path,
    read_json,
    replacing,
    to_json,
    write_json,
)
from shardrun.trainer.run.ownership import Files, Notify, Record, Written, print_note
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.file_names import STARTING_MODEL, TRAINING_CONFIG
from shardrun.trainer.util.yaml_text import dump_yaml

FORMAT_VERSION = 1

BASE_PREDICTIONS = "base_predictions.jsonl"
RECORDED_FILES = (
    "job.yaml", "plan.json", "accelerate.yaml", "deepspeed.json", "job.sbatch", "fallback.json", "trackers.json",
    "report.html", "eval_results.json", "test_results.json", "eval_predictions.jsonl", "test_predictions.jsonl",
    BASE_PREDICTIONS,
)  # fmt: skip
"""The files that a run writes whole, through `RunFolder.replacing`. Its status, events and logs change all the time."""
SWEEP_FILE = ".shardrun-sweep.json"
"""The record in a sweep's folder, which holds runs and cannot be one."""
RUN_FOLDERS = ("checkpoints", "final", STARTING_MODEL, "tensorboard", "evaluations")


class _Status(BaseModel, strict=True):
    """The fields of status.json that readers count on."""

    state: Literal["queued", "running", "stopped", "finished", "failed"] = "stopped"
    step: int = 0
    total_steps: int | None = None
    backend: str | None = None
    world_size: int | None = None
    slurm_job_id: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class RunFolder:
    """The paths of one run's files, with access to its job, plan, status and events."""

    path: Path

    @classmethod
    def of(cls, job: Job) -> "RunFolder":
        return cls(Path(job.output))

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        """Open a folder that already holds a run, or raise `UserError`."""
        run = cls(Path(path).expanduser().absolute())
        if (run.path / SWEEP_FILE).exists():
            raise UserError(f"{path} holds a sweep. Give one of its runs: `shardrun status` names the best.")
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
        """The file that asks the ranks to save at the end of the step and exit."""
        return self.path / "STOP"

    @property
    def fallback_file(self) -> Path:
        """The file with the `execution` values that this run fell back to after a failure."""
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

    @property
    def starting_model(self) -> Path:
        """The run's own copy of the adapter that it starts from, if it starts from one."""
        return self.path / STARTING_MODEL

    @property
    def has_final(self) -> bool:
        """Whether `final/` holds an export. That the folder exists is not enough, since it may hold only user files."""
        return any((self.final / name).is_file() for name in (ownership.RECORD_FILE, TRAINING_CONFIG))

    @property
    def evaluations_folder(self) -> Path:
        return self.path / "evaluations"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def collective_trace(self, rank: int) -> Path:
        """The flight recorder's dump, which a rank writes when it seems to hang."""
        return self.logs / "collectives" / f"rank_{rank}"

    def holds_a_run(self) -> bool:
        """Return whether shardrun has used this folder for a run."""
        if (self.path / RUN_RECORD_FILE).exists():
            return True
        if self.job_file.is_file() and self.job_file.read_bytes().startswith(STORED_JOB_HEADER.encode()):
            return True
        return {"format", "updated"} <= read_json(self.status_file).keys()

    def check_is_ours(self) -> None:
        """Raises `UserError` if a run here would overwrite files that shardrun did not write."""
        for folder in (self.path, self.logs, self.checkpoints, self.final):
            if ownership.is_present(folder) and not folder.is_dir():
                what = "a file" if folder.exists() else "a broken link"
                raise UserError(f"output: {folder} is {what}, where a run needs a folder. Move it away.")
        if self.holds_a_run():
            return
        if (self.path / SWEEP_FILE).exists():
            raise UserError(f"output: {self.path} holds a sweep. Set `output` to a new folder.")
        for name in (*RECORDED_FILES, self.status_file.name, self.metrics_file.name, *RUN_FOLDERS):
            if (self.path / name).exists():
                raise UserError(
                    f"output: a run would overwrite {self.path / name}. Set `output` to a new folder."
                )

    def written_files(self) -> Files:
        """Return the files directly in this folder that shardrun wrote whole, as it left them."""
        if record := ownership.read_record(self.path / RUN_RECORD_FILE):
            return record.files
        return migrations.unrecorded_run_files(self.path)

    def exported_files(self, folder: Path) -> Files:
        """Return the files that shardrun wrote in `final/`, another export or an evaluation's folder."""
        if record := ownership.read_record(folder / ownership.RECORD_FILE):
            return record.files
        return migrations.unrecorded_export_files(folder)

    @contextmanager
    def _changing_record(self) -> Iterator[dict[str, Written | None]]:
        # Any rank may write the plan after running out of memory, and `shardrun report` runs at any time.
        with FileLock(self.path / ".record.lock"):
            files = dict(self.written_files())
            yield files
            ownership.write_record(self.path / RUN_RECORD_FILE, Record(files=files))

    @contextmanager
    def replacing(self, name: str, notify: Notify = print_note) -> Iterator[Path]:
        """Yield an unused path. A file that the block makes there becomes this folder's `name`, and is recorded.

        An earlier file of that name is replaced if it is as shardrun left it, and is otherwise set aside.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        draft = draft_path(self.path / name)
        try:
            yield draft
            if draft.exists():
                with self._changing_record() as files:
                    old, new = files.get(name), Written.of(draft)
                    if not (old and old.matches(self.path / name)):
                        ownership.make_way(self.path, {name: new}, notify)
                    draft.replace(self.path / name)
                    files[name] = new
        finally:
            discard(draft)

    def write_text(self, name: str, text: str, notify: Notify = print_note) -> None:
        with self.replacing(name, notify) as draft:
            draft.write_text(text, encoding="utf-8")

    def write_json(self, name: str, values: Any, notify: Notify = print_note) -> None:
        self.write_text(name, to_json(values, indent=2) + "\n", notify)

    def remove(self, *names: str) -> None:
        """Delete these of the `RECORDED_FILES`. One that is not as shardrun left it is set aside."""
        if present := [name for name in names if ownership.is_present(self.path / name)]:
            with self._changing_record() as files:
                ownership.remove_recorded(self.path, {name: files.pop(name, None) for name in present})

    def read_job(self) -> Job:
        """Load the stored job, with `output` set to this folder, which may have been moved since."""
        return load_job(self.job_file, {"output": str(self.path)})

    def write_job(self, job: Job) -> None:
        self.write_text(self.job_file.name, STORED_JOB_HEADER + dump_yaml(job.to_dict()))

    def read_plan(self) -> Plan | None:
        """Load the stored plan. Returns None if there is none, or if it does not validate."""
        try:
            return Plan.model_validate(read_json(self.plan_file))
        except ValidationError:
            return None

    def write_plan(self, plan: Plan) -> None:
        self.write_json(self.plan_file.name, plan.model_dump(mode="json"))

    def read_status(self) -> dict[str, Any]:
        """Read status.json, which is empty for a run that has not started. Raises `UserError` if it is damaged."""
        status = read_json(self.status_file)
        try:
            _Status.model_validate(status)
        except ValidationError as error:
            raise damaged_file(self.status_file, f"{error.errors()[0]['loc'][0]} has a wrong value") from None
        return status

    def update_status(self, **changes: Any) -> None:
        """Merge `changes` into status.json."""
        status = self.read_status() | changes | {"format": FORMAT_VERSION, "updated": round(time.time(), 3)}
        write_json(self.status_file, status)

    def record(self, event: str, **values: Any) -> None:
        """Append an event, with the current time, to metrics.jsonl."""
        line = to_json({"event": event, **values, "time": round(time.time(), 3)})
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def events(self, kind: str | None = None) -> list[Event]:
        """Read the events in metrics.jsonl in order, all of them or those of one kind."""
        log = read_log(self.metrics_file)
        if log.stray_line:
            raise UserError(
                f"{self.metrics_file}, line {log.stray_line}: this is not an event. Delete the line."
            )
        return [event for event in log.events if kind in (None, event["event"])]

    def evaluations(self) -> dict[int, dict[str, float]]:
        """Return the metrics of each evaluation, by step."""
        return {
            event["step"]: {
                name: value for name, value in event.items() if name not in ("event", "step", "time")
            }
            for event in self.events("eval")
        }

    def rewind(self, step: int, saved: Sequence[Event] = (), notify: Notify = print_note) -> None:
        """Drops the step and eval events after `step`, which a resumed run will repeat. Step 0 drops them all.

        `saved` are the events in that step's checkpoint. If the file no longer begins with them, they replace it. A
        file that was edited or damaged is moved to `kept/`.
        """
        log = read_log(self.metrics_file)
        kept = [e for e in log.events if e["event"] not in ("step", "eval") or (step and e["step"] <= step)]
        if differs := kept[: len(saved)] != list(saved):
            notify(
                f"warning: {self.metrics_file} has lost or changed events. They are restored from step {step}."
            )
            kept = list(saved)
        with replacing(self.metrics_file) as draft:
            draft.write_text("".join(to_json(event) + "\n" for event in kept), encoding="utf-8")
            if log.is_edited or (differs and log.events):
                ownership.set_aside(self.path, [self.metrics_file.name], notify)
