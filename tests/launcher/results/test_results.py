"""Trying and shipping a result."""

import json
import os
import shutil

import pytest
from typer.testing import CliRunner

from shardrun.launcher.cli import app
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError
from support.hub import fake_hub
from support.runs import assert_same_weights, launch, shardrun, tiny_job


def command(*words, **options):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, **options).stdout


@pytest.fixture(scope="module")
def run(tiny_llama, chats, tmp_path_factory):
    keys = {"model__quantization": "4bit", "data__eval_size": 3, "checkpoint__every": 2, "eval__every": 2}
    return launch(
        tiny_job(tiny_llama, chats, tmp_path_factory.mktemp("run") / "run", train__max_steps=4, **keys)
    )


def test_any_checkpoint_can_be_scored_and_exported(run, chats):
    early, last = (event["loss"] for event in run.events("eval"))
    assert json.loads(command("eval", run.path, "--checkpoint", 2, "--json"))["loss"] == pytest.approx(
        early, rel=1e-5
    )
    assert json.loads(command("eval", run.path, "--json"))["loss"] == pytest.approx(last, rel=1e-5)
    assert json.loads(command("eval", run.path, "--data", chats, "--json"))["examples"] == 11
    command("export", run.path, "--checkpoint", "step-000002")
    assert json.loads((run.path / "exports/step-000002/metrics.json").read_text())["eval_loss"] == early
    with pytest.raises(UserError, match="those of steps 2, 4"):
        command("export", run.path, "--checkpoint", 3)


def test_a_merge_after_qlora_is_the_model_that_was_trained_even_with_no_checkpoint_left(run, tmp_path):
    from safetensors.torch import load_file

    command("export", run.path, "--merge", "--out", tmp_path / "merged")
    merged = launch(run.read_job().updated({
        "model.name": str(tmp_path / "merged"), "model.quantization": "none", "output": str(tmp_path / "again"),
        "eval.every": "auto", "train.max_steps": 1,
    }))  # fmt: skip
    assert merged.events("eval")[0]["loss"] == pytest.approx(run.events("eval")[-1]["loss"], rel=1e-4)
    bare = RunFolder(
        shutil.copytree(run.path, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    )
    command("export", bare.path, "--merge", "--out", tmp_path / "second")
    assert_same_weights(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("merged", "second")), 0
    )


def test_an_export_overwrites_nobodys_files(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        command("export", run.path, "--out", tmp_path)
    assert (tmp_path / "notes.txt").exists()


def test_a_conversation_remembers_its_turns_until_an_empty_line(run):
    ask = ["predict", run.path, "--max-new-tokens", 6]
    alone = command(*ask, "the cat")
    assert command(*ask, input="the cat\n\nthe cat\n") == alone * 2
    assert command(*ask, input="the cat\nthe cat\n") != alone * 2


def test_a_push_is_private_checked_first_and_can_be_repeated(run):
    with fake_hub() as hub:
        words, options = ["export", run.path, "--hub", "me/model"], {"env": os.environ | hub.variables}
        hub.role = "read"
        refused = shardrun("train", run.job_file, "export.hub=me/model", **options)
        assert (refused.returncode, "may only read" in refused.stderr) == (2, True)
        hub.role, hub.refuses_uploads = "write", True
        failed = shardrun(*words, **options)
        assert (failed.returncode, "tries again" in failed.stderr) == (1, True), failed.stderr
        hub.refuses_uploads = False
        assert shardrun(*words, **options).returncode == 0
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    local = {file.name: file.read_bytes() for file in run.final.iterdir()}
    assert hub.files.keys() == local.keys()
    # The path of the base model is taken out of the first, which the second records.
    assert {name for name in local if hub.files[name] != local[name]} == {
        "adapter_config.json",
        ".shardrun.json",
    }
