import json
import shutil
import struct

import pytest

from shardrun.trainer.checkpoint.folder import checkpoint_path
from shardrun.trainer.reporting.trackers import Trackers
from shardrun.trainer.run.files import read_json
from support.runs import curve, launch, tiny_job

LOCAL_ONLY = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trackers")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOCAL_ONLY.items():
            patch.setenv(name, value)
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(folder / "wandb-home"))
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "WANDB_DIR", "WANDB_RUN_ID"):
            patch.delenv(name, raising=False)
        yield folder


@pytest.fixture(scope="module")
def resumed(home, tiny_llama, chats):
    """Its step 3 is done twice, as after a kill, and the second start is from another working directory."""
    for library in ("tensorboard", "wandb", "mlflow"):
        pytest.importorskip(library)
    keys = {"report_to": ["tensorboard", "wandb", "mlflow"], "checkpoint__every": 2, "data__eval_size": 2}
    job = tiny_job(tiny_llama, chats, home / "run", train__max_steps=5, **keys)
    (home / "elsewhere").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        shutil.rmtree(checkpoint_path(launch(job, stop_at=3), 3))
        patch.chdir(home / "elsewhere")
        run = launch(job)
    assert "The tracker" not in run.rank_log(0).read_text()
    return run


def scalars(run, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        (event.step, event.value)
        for event in EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars(name)
    ]


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, in which a record may come in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
        at += -at % 2**15 if -at % 2**15 < 7 else 0


def test_tensorboard_has_one_run_with_each_step_once(resumed):
    steps, losses = zip(*scalars(resumed, "train/loss"), strict=True)
    assert steps == (1, 2, 3, 4, 5)
    assert losses == pytest.approx(curve(resumed))
    assert [step for step, _ in scalars(resumed, "eval/loss")] == [e["step"] for e in resumed.events("eval")]
    assert all(path.is_file() for path in (resumed.path / "tensorboard").iterdir())


def test_wandb_has_both_starts_under_one_id(resumed):
    files = sorted(resumed.path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    assert len(files) == 2
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    losses = {row["step"]: row["train/loss"] for row in rows if "train/loss" in row}
    assert losses == pytest.approx(dict(enumerate(curve(resumed), start=1)))


def test_mlflow_has_one_run(resumed, home):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{home}/mlflow.db")
    (found,) = client.search_runs([client.get_experiment_by_name("shardrun").experiment_id])
    losses = {
        metric.step: metric.value for metric in client.get_metric_history(found.info.run_id, "train/loss")
    }
    assert losses == pytest.approx(dict(enumerate(curve(resumed), start=1)))
    assert (found.info.status, found.data.params["train.learning_rate"]) == ("FINISHED", "0.01")


def test_a_tracker_that_cannot_start_stops_neither_training_nor_the_others(
    tiny_llama, chats, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-store:")
    run = launch(tiny_job(tiny_llama, chats, tmp_path / "run", report_to=["mlflow", "tensorboard"]))
    assert run.read_status()["state"] == "finished"
    assert run.rank_log(0).read_text().count("mlflow failed, and training goes on") == 1
    assert len(scalars(run, "train/loss")) == 3


def test_a_tracker_that_fails_midway_is_dropped_with_one_warning(resumed, home, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "midway")
    monkeypatch.chdir(tmp_path)
    warnings, client = [], MlflowClient()
    trackers = Trackers(tiny_job("a/b", "c/d", tmp_path, report_to="mlflow"), 0, warnings.append)
    trackers.log("eval", {"step": 1, "pass@1": 0.5, "loss": float("nan"), "absent": None})
    run_id = read_json(tmp_path / "trackers.json")["mlflow"]
    assert (client.get_run(run_id).data.metrics["eval/pass_at_1"], warnings) == (0.5, [])
    client.delete_run(run_id)
    for step in (2, 3):
        trackers.log("train", {"step": step, "loss": 1.0})
    trackers.close()
    assert len(warnings) == 1


def test_a_tracker_gets_nothing_of_slurm_no_local_path_and_no_secret(tiny_llama, chats, tmp_path):
    pytest.importorskip("tensorboard")
    keys = {"slurm__account": "private-1", "objective": {"name": "own:loss", "judge_token": "private-2"}}
    keys |= {"report_to": "tensorboard", "data__system": "Call http://ada:private-3@tools.invalid"}
    Trackers(tiny_job(tiny_llama, chats, tmp_path, **keys), 0, pytest.fail).close()
    (sent,) = (file.read_bytes() for file in (tmp_path / "tensorboard").iterdir())
    assert b"tools.invalid" in sent and b"private-" not in sent and bytes(tiny_llama.parent) not in sent
