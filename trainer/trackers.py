"""TensorBoard, Weights & Biases and MLflow, through Accelerate's trackers. One that fails is dropped."""

import logging
import os
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.run_folder import RunFolder, read_json, write_json

log = logging.getLogger(__name__)


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value if isinstance(value, int | float | str) else str(value)
    return flat


class Trackers:
    def __init__(self, job: Job, start_step: int, warn: Callable[[str], None]) -> None:
        self._job, self._run, self._warn = job, RunFolder.of(job), warn
        self._ids_file = self._run.path / "trackers.json"
        self._open: dict[str, Any] = {}
        for name in job.report_to:
            self._guarded(name, self._start, name, start_step)

    def _guarded(self, name: str, action: Callable[..., object], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            log.exception("The tracker %s failed", name)
            self._open.pop(name, None)
            self._warn(f"The tracker {name} failed, and training goes on without it: {error}")

    def _start(self, name: str, start_step: int) -> None:
        from accelerate import tracking

        ids = read_json(self._ids_file)
        if name == "tensorboard":
            # purge_step hides the steps that a resumed run is about to do again.
            purge_step = start_step + 1 if start_step else 0
            tracker = tracking.TensorBoardTracker("tensorboard", str(self._run.path), purge_step=purge_step)
        elif name == "wandb":
            options = {
                "name": self._job.name,
                "id": ids.get(name, uuid.uuid4().hex),
                "dir": str(self._run.path),
            }
            tracker = tracking.WandBTracker(
                os.environ.get("WANDB_PROJECT", "shardrun"), resume="allow", **options
            )
        else:
            tracker = tracking.MLflowTracker("shardrun", run_id=ids.get(name), run_name=self._job.name)
        tracker.start()
        self._open[name] = tracker
        if name == "wandb":
            # Its own step may not go back, and a resumed run's does.
            tracker.run.define_metric("*", step_metric="step")
        if name not in ids:
            run_id = (
                tracker.run.id if name == "wandb" else tracker.tracker.info.run_id if name == "mlflow" else ""
            )
            write_json(self._ids_file, ids | {name: run_id})
            if name != "wandb":
                tracker.store_init_configuration(_flat(self._job.to_dict()))
        if name == "wandb":
            tracker.store_init_configuration(_flat(self._job.to_dict()))

    def _log(self, name: str, values: dict[str, float], step: int) -> None:
        if name == "wandb":
            self._open[name].log(values | {"step": step})
        elif name == "mlflow":
            self._open[name].log(
                {re.sub(r"[^\w./ -]", "_", key): value for key, value in values.items()}, step
            )
        else:
            self._open[name].log(values, step)

    def log(self, group: str, record: Mapping[str, Any]) -> None:
        values = {f"{group}/{key}": value for key, value in record.items() if key != "step"}
        for name in list(self._open):
            self._guarded(name, self._log, name, values, record["step"])

    def close(self) -> None:
        for name in list(self._open):
            self._guarded(name, self._open.pop(name).finish)
