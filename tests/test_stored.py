"""A run that was stored in each format still opens whole. Never write the files under `stored/` again."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shardrun import launcher
from shardrun.launcher.cli import app
from shardrun.trainer.checkpoint import folder as checkpoints
from shardrun.trainer.config import run_folder
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.config.run_folder import RunFolder
from support.runs import curve, launch

STORED = Path(__file__).parent / "stored"
NEWEST = max(checkpoints.FORMAT_VERSION, run_folder.FORMAT_VERSION)


@pytest.fixture(params=range(1, NEWEST + 1))
def stored(request, tmp_path):
    """A model, its data, a run that was stopped at step 2, and the curve of the same job left to finish."""
    folder = shutil.copytree(STORED / f"format-{request.param}", tmp_path / "stored")
    for file in (*folder.rglob("*.json*"), *folder.rglob("*.yaml")):
        file.write_bytes(file.read_bytes().replace(b"/STORED", bytes(folder)))
    return folder


def test_it_resumes_to_the_curve_that_it_would_have_had(stored):
    run = launch(RunFolder.open(stored / "run").read_job(), "ddp", 2)
    assert [start["step"] for start in run.events("start")] == [0, 2]
    for key, expected in json.loads((stored / "unbroken.json").read_text()).items():
        assert curve(run, key) == pytest.approx(expected, rel=1e-4), key


def test_it_is_shown_reported_and_exported(stored):
    run = RunFolder.open(stored / "run")
    status = launcher.status(run.path)
    assert (status["state"], status["step"], run.read_plan().backend) == ("stopped", 2, "single")
    for words in (["report", str(run.path)], ["export", str(run.path), "--merge"]):
        assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    assert "Training loss" in (run.path / "report.html").read_text()
    assert (run.path / "exports/step-000002-merged/model.safetensors").is_file()


def test_a_job_without_an_output_keeps_its_folder():
    job = load_job(None, {"lora.r": 8, "train.seed": 1}, model="org/model", data="org/data")
    assert Path(job.output).name == "train_causal-lm_bfa28b5c"
