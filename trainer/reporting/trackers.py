"""TensorBoard, Weights & Biases and MLflow, through Accelerate's trackers. One that fails is dropped."""

import logging
import os
import re
import textwrap
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.export.sharing import shareable
from shardrun.trainer.reporting.summary import dotted, public_values
from shardrun.trainer.run.files import read_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.secrets import without_secrets
from shardrun.trainer.util.yaml_text import dump_yaml

log = logging.getLogger(__name__)

_PROJECT = "shardrun"
_LOGIN_SECONDS = 10


class Trackers:
    """The trackers in the job's `report_to`. Their run ids are stored, so a resume continues the same runs."""

    def __init__(self, job: Job, start_step: int, warn: Callable[[str], None]) -> None:
        self._job, self._folder, self._warn = job, RunFolder.of(job).path, warn
        self._start_step, self._ids_file = start_step, self._folder / "trackers.json"
        self._open: dict[str, Any] = {}
        starts = {
            "tensorboard": self._start_tensorboard,
            "wandb": self._start_wandb,
            "mlflow": self._start_mlflow,
        }
        for name in dict.fromkeys(job.report_to):
            self._guarded(name, starts[name])

    def _guarded(self, name: str, action: Callable[..., object], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:  # A tracker's library or server can fail in any way.
            log.info("The tracker %s failed", name, exc_info=True)
            cause = textwrap.shorten(without_secrets(f"{type(error).__name__}: {error}", os.environ), 300)
            self._warn(f"warning: The tracker {name} failed, and training goes on without it: {cause}")
            if tracker := self._open.pop(name, None):
                try:
                    tracker.finish()
                except Exception:  # It has failed already, and the user has been told.
                    log.info("The tracker %s could not be closed", name, exc_info=True)

    def _started(self, tracker: Any) -> Any:
        tracker.start()
        self._open[tracker.name] = tracker
        return tracker

    def _remember(self, **ids: str) -> None:
        RunFolder(self._folder).write_json(self._ids_file.name, read_json(self._ids_file) | ids, self._warn)

    def _keys(self) -> dict[str, Any]:
        values = public_values(shareable(self._job.to_dict()))
        return {key: value for key, value in dotted(values) if value not in (None, "", [])}

    def _start_tensorboard(self) -> None:
        from accelerate.tracking import TensorBoardTracker

        # This hides the steps that a resumed run is about to do again.
        purge_step = self._start_step + 1 if self._start_step else 0
        tracker = self._started(TensorBoardTracker("tensorboard", str(self._folder), purge_step=purge_step))
        # As text, since TensorBoard would list hyperparameters as a run of their own.
        tracker.log({"job": textwrap.indent(dump_yaml(self._keys()), "    ")}, step=purge_step)

    def _start_wandb(self) -> None:
        from accelerate.tracking import WandBTracker

        run_id = read_json(self._ids_file).get("wandb") or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex
        # W&B must not take over the screen, nor wait for a key that nobody will type.
        settings = {"console": "off", "login_timeout": _LOGIN_SECONDS}
        options = {
            "name": self._job.name,
            "id": run_id,
            "dir": os.environ.get("WANDB_DIR", str(self._folder)),
        }
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        tracker = self._started(WandBTracker(project, resume="allow", settings=settings, **options))
        self._remember(wandb=run_id)
        # W&B's own step counter cannot go back, as a resumed run's step does.
        tracker.run.define_metric("*", step_metric="step")
        tracker.store_init_configuration(self._keys())

    def _start_mlflow(self) -> None:
        import mlflow
        from accelerate.tracking import MLflowTracker

        # MLflow's default limits would block every rank for minutes when the server is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        ids = read_json(self._ids_file)
        if not mlflow.is_tracking_uri_set():
            # The default store is in the working directory, and a resume may start from another.
            store = ids.get("mlflow_store") or mlflow.get_tracking_uri()
            mlflow.set_tracking_uri(store)
            self._remember(mlflow_store=store)
        tracker = self._started(MLflowTracker(_PROJECT, run_id=ids.get("mlflow"), run_name=self._job.name))
        if "mlflow" not in ids:  # MLflow refuses to change a parameter, as a longer run would.
            self._remember(mlflow=tracker.tracker.info.run_id)
            tracker.store_init_configuration(_mlflow_names(self._keys()))

    def _log(self, name: str, values: dict[str, float], step: int) -> None:
        if name == "wandb":
            self._open[name].log(values | {"step": step})
        else:
            self._open[name].log(_mlflow_names(values) if name == "mlflow" else values, step)

    def log(self, group: str, record: Mapping[str, Any]) -> None:
        """Log the record's numbers as `group/name`, at the record's `step`."""
        values = {
            f"{group}/{key}": float(value)
            for key, value in record.items()
            if key != "step" and isinstance(value, int | float)
        }
        for name in list(self._open):
            self._guarded(name, self._log, name, values, record["step"])

    def close(self) -> None:
        for name in list(self._open):
            self._guarded(name, self._open.pop(name).finish)


def _mlflow_names(values: dict[str, Any]) -> dict[str, Any]:
    """Replace the characters that MLflow refuses in a name, such as the `@` of `pass@1`."""
    return {re.sub(r"[^\w./ -]", "_", key.replace("@", "_at_")): value for key, value in values.items()}
