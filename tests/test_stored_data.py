"""Runs that were stored before their data was read as it is today. Never write the files under `stored/` again."""

import json

import pytest
from typer.testing import CliRunner

from shardrun import launcher
from shardrun.launcher.cli import app
from shardrun.trainer.checkpoint.folder import checkpoint_path, read_state, write_state
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError
from support.commands import refusal
from support.runs import curve, failure, launch, tiny_job
from support.stored import copy_of_stored
from support.tiny import write_rows


@pytest.fixture
def stored(tmp_path):
    return copy_of_stored("format-1-older-reading", tmp_path)


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_classifier_keeps_its_hold_out_and_its_fractions_as_classes(stored):
    run, expected = RunFolder.open(stored / "ratings"), json.loads((stored / "unbroken.json").read_text())
    assert command("predict", run.path, "the cat").strip() in ("0.5", "1.5", "2.5")
    launch(run.read_job())
    assert curve(run) == pytest.approx(expected["loss"], rel=1e-4)
    assert run.events("eval")[-1]["loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    assert json.loads(command("eval", run.path, "--json"))["loss"] == pytest.approx(
        expected["eval_loss"], rel=1e-4
    )
    assert launcher.train(run.job_file)["state"] == "finished"
    assert (
        launcher.data(run.job_file, {"data.problem": "auto"})["label_names"] == []
    )  # A new run's regression.


def test_corrected_rows_stop_a_resume_until_the_job_accepts_them(stored):
    run = RunFolder.open(stored / "flags")
    with pytest.raises(UserError, match=r"(?s)marked as not to be trained.*accept_corrections=true"):
        launcher.train(run.job_file)
    assert "accept_corrections" in failure(run.read_job())
    assert json.loads(command("eval", run.path, "--json"))["examples"] == 2
    command("export", run.path, "--out", stored / "export")
    launch(run.read_job().updated({"checkpoint.accept_corrections": True}), stop_at=3)
    launch(run.read_job())  # Its newest checkpoint is of the corrected rows.
    assert [start["step"] for start in run.events("start")] == [0, 2, 3]


def test_accepting_corrections_does_not_accept_other_data(stored):
    run, accepting = RunFolder.open(stored / "flags"), {"checkpoint.accept_corrections": True}
    launch(run.read_job().updated(accepting), stop_at=3)  # This checkpoint has the checksum of its sources.
    checkpoint, older = checkpoint_path(run, 3), {"encoder_version": 2, "data_fingerprint": "other"}
    write_state(checkpoint, read_state(checkpoint).model_copy(update=older))
    with pytest.raises(UserError, match=r"now\. The cause is one of these corrections"):
        launcher.train(run.job_file, {"checkpoint.accept_corrections": False})
    file = stored / "flags.jsonl"
    file.write_text(file.read_text().replace("cat", "dog"))
    with pytest.raises(UserError, match="trained on other examples: the contents"):
        launcher.train(run.job_file, accepting)
    assert "trained on other examples: the contents" in refusal("eval", run.path)


def test_a_run_without_a_checksum_of_its_sources_says_that_they_may_have_changed(stored, capsys):
    assert "Unless the data has changed" in refusal("train", stored / "flags" / "job.yaml")
    launcher.evaluate(stored / "flags")
    assert "Either the data has changed" in capsys.readouterr().err


def test_a_run_from_before_split_columns_is_scored_on_the_rows_that_it_held_out(tiny_llama, tmp_path, capsys):
    splits = ["train", "train", "test"] * 8
    rows = [
        {"prompt": f"the cat {n}", "response": "a dog " * (n + 1), "split": s} for n, s in enumerate(splits)
    ]
    keys = {"data__ignore": ["split"], "data__eval_size": 4, "train__max_steps": 1}
    job = tiny_job(tiny_llama, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", **keys)
    run, as_stored = launch(job), job.updated({"data.ignore": []})
    checkpoint = checkpoint_path(run, 1)
    write_state(
        checkpoint,
        read_state(checkpoint).model_copy(
            update={"encoder_version": 3, "sources_checksum": "", "job": as_stored.to_dict()}
        ),
    )
    run.write_job(as_stored)
    assert launcher.evaluate(run.path) == pytest.approx(run.evaluations()[1])
    assert "the data has changed" not in capsys.readouterr().err


def test_a_restart_on_rows_that_are_now_refused_deletes_nothing(tiny_llama, tmp_path):
    rows = [{"prompt": f"the cat {n}", "responses": ["red", "blue"], "votes": [1, 5]} for n in range(5)]
    job = tiny_job(tiny_llama, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", objective="dpo")
    run = launch(job.updated({"data.ignore": ["votes"]}))
    run.write_job(job)
    assert "votes" in refusal("train", run.job_file, "--restart")
    assert run.has_final
