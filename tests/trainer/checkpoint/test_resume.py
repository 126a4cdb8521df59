"""Any run resumes on any layout, and only as the same job."""

import json
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file

from shardrun.trainer.checkpoint.folder import checkpoint_path, read_state, saved_steps
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError
from support.combinations import slow
from support.ranks import faults
from support.runs import (
    assert_same_curve,
    assert_same_weights,
    curve,
    failure,
    final_weights,
    finish,
    launch,
    start,
    tiny_job,
    train_only,
)
from support.tiny import make_model, write_chats


@pytest.mark.parametrize("lora", [False, slow(True)])
def test_a_run_that_changes_layout_at_every_start_gives_the_uninterrupted_curve(
    tiny_llama, chats, tmp_path, lora
):
    keys = {"lora": lora, "train__epochs": 4, "train__weight_decay": 0.1, "train__learning_rate": 1e-3}
    whole = launch(tiny_job(tiny_llama, chats, tmp_path / "whole", **keys))
    job = tiny_job(tiny_llama, chats, tmp_path / "run", **keys)
    for backend, ranks, step in [
        ("zero3", 2, 2),
        ("single", 1, 4),
        ("fsdp", 3, 5),
        ("zero2", 2, 7),
        ("zero3", 3, 9),
    ]:
        status = launch(job, backend, ranks, stop_at=step).read_status()
        assert (status["state"], status["step"]) == ("stopped", step)
    run = launch(job, "zero1", 2, offload="optimizer")
    assert len(curve(run)) == 12
    assert_same_curve(run, whole)
    assert_same_weights(final_weights(run), final_weights(whole))


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor", "adamw-8bit"])
def test_a_resume_on_the_same_plan_is_exact_with_dropout_and_a_curriculum(
    tiny_llama, chats, tmp_path, optimizer
):
    keys = {"lora": False, "model__config": {"attention_dropout": 0.3}, "train__optimizer": optimizer}
    keys |= {"train__epochs": 2, "train__length_curriculum": {"start": 20, "steps": 5}}
    whole = train_only(tiny_job(tiny_llama, chats, tmp_path / "whole", **keys))
    job = tiny_job(tiny_llama, chats, tmp_path / "run", **keys)
    train_only(job, stop_at=4)
    assert_same_curve(train_only(job), whole, 1e-6)
    assert sum(curve(whole, "tokens")[:3]) < sum(curve(whole, "tokens")[3:])


@pytest.fixture(scope="module")
def stopped(tiny_llama, chats, tmp_path_factory):
    job = tiny_job(
        tiny_llama, chats, tmp_path_factory.mktemp("stopped") / "run", train__max_steps=6, checkpoint__every=1
    )
    launch(job, stop_at=3)
    return job


@pytest.fixture
def job(stopped, tmp_path):
    """The stopped run, moved to another folder."""
    shutil.copytree(stopped.output, tmp_path / "run")
    return stopped.updated({"output": str(tmp_path / "run")})


def test_a_lora_checkpoint_is_safetensors_and_json_with_no_frozen_weight(stopped):
    run = RunFolder.of(stopped)
    assert saved_steps(run) == [2, 3]
    folder = checkpoint_path(run, 3)
    assert {file.suffix for file in folder.iterdir()} == {".json", ".safetensors"}
    tensors = {
        name: values for file in folder.glob("*.safetensors") for name, values in load_file(file).items()
    }
    assert {name.partition("/")[0] for name in tensors} == {"weight", "exp_avg", "exp_avg_sq"}
    assert all(".lora_" in name and str(values.dtype) == "torch.float32" for name, values in tensors.items())


def test_a_kill_during_a_save_leaves_the_checkpoint_before_it(job):
    run = RunFolder.of(job)
    run.record("step", step=4, loss=-1.0)
    half_written = run.checkpoints / ".step-000004.partial"
    half_written.mkdir()
    (half_written / "part-0000-0007.safetensors").write_bytes(b"half")
    launch(job)
    assert run.events("start")[-1]["step"] == 3
    assert len(curve(run)) == 6
    assert min(curve(run)) > 0
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["step-000005", "step-000006"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(job):
    error = failure(job, "ddp", 2, before=partial(faults.small_disk, 50_000))
    assert "Cannot save" in error
    assert sorted(path.name for path in RunFolder.of(job).checkpoints.iterdir()) == [
        "step-000002",
        "step-000003",
    ]
    assert len(curve(launch(job))) == 6


def test_a_changed_job_is_refused_by_its_key_and_the_run_is_left_alone(job):
    run = RunFolder.of(job)
    before = run.job_file.read_text(), run.read_status()
    assert finish(start(job.updated({"train.seed": 7}))) == [2]
    assert (run.job_file.read_text(), run.read_status()) == before


def test_changed_data_is_refused_but_moved_data_is_not(job, chats, tmp_path):
    assert "data.train" in failure(
        job.updated({"data.train": str(write_chats(tmp_path / "other.jsonl", 11, seed=5))})
    )
    moved = shutil.copy(chats, tmp_path / "moved.jsonl")
    assert len(curve(train_only(job.updated({"data.train": str(moved)})))) == 6


def test_a_finished_run_can_be_made_longer(job):
    launch(job)
    run = launch(job.updated({"train.max_steps": 8, "checkpoint.keep": 1}))
    assert len(curve(run)) == 8
    assert "schedule is recomputed" in run.rank_log(0).read_text()
    assert json.loads((run.final / "metrics.json").read_text())["step"] == 8


def test_a_checkpoint_from_a_later_release_is_refused(job):
    file = checkpoint_path(RunFolder.of(job), 3) / "state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="newer shardrun"):
        read_state(file.parent)


@pytest.mark.parametrize(("backend", "ranks"), [("single", 1), ("zero2", 2), slow("zero3", 2)])
def test_the_best_step_is_kept_and_becomes_final(chats, tmp_path, backend, ranks):
    model, held_out = make_model(tmp_path / "model"), write_chats(tmp_path / "eval.jsonl", 7, seed=3)
    keys = {
        "lora": False,
        "train__max_steps": 12,
        "train__schedule": "constant",
        "train__learning_rate": 0.05,
    }
    keys |= {"data__eval": str(held_out), "data__test": str(held_out), "eval__every": 2, "eval__best": "loss"}
    run = launch(tiny_job(model, chats, tmp_path / "run", checkpoint__keep=1, **keys), backend, ranks)
    best = min(run.events("eval"), key=lambda event: event["loss"])
    assert best["step"] < 12, "the test needs a run that overfits"
    assert saved_steps(run) == [best["step"], 12]
    for name in ("eval_results.json", "test_results.json"):
        assert json.loads((run.path / name).read_text())["loss"] == pytest.approx(best["loss"], rel=1e-5)
    again = launch(
        tiny_job(run.final, chats, tmp_path / "again", data__eval=str(held_out), train__max_steps=1)
    )
    assert again.events("eval")[0]["loss"] == pytest.approx(best["loss"], rel=1e-5)
