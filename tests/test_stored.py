"""A run that was stored in each format still opens whole. Never write the files under `stored/` again."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shardrun import launcher
from shardrun.launcher.cli import COMMANDS, app
from shardrun.launcher.runs.restarting import clear_run
from shardrun.trainer.checkpoint import folder as checkpoints
from shardrun.trainer.checkpoint.base_model import fingerprint
from shardrun.trainer.checkpoint.integrity import verify
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.engine.resuming import corrected_computations
from shardrun.trainer.resolving.spec import model_spec
from shardrun.trainer.resolving.starting_model import starting_files
from shardrun.trainer.run import folder as run_folder
from shardrun.trainer.run.folder import RunFolder
from support.combinations import slow
from support.commands import contents, flip_bit, refusal, succeeds
from support.runs import curve, failure, in_new_process, launch
from support.stored import cap_memory, copy_of_stored, try_every_command

NEWEST = max(checkpoints.FORMAT_VERSION, run_folder.FORMAT_VERSION)
STORED = Path(__file__).with_name("stored")
RUNS = [str(file.parent.relative_to(STORED)) for file in sorted(STORED.rglob("job.yaml"))]


@pytest.fixture(params=[f"format-{version}" for version in range(1, NEWEST + 1)])
def stored(request, tmp_path):
    """A model, its data, a run that was stopped at step 2, and the curve of the same job left to finish."""
    return copy_of_stored(request.param, tmp_path)


def test_it_resumes_to_the_curve_that_it_would_have_had(stored):
    run = launch(RunFolder.open(stored / "run").read_job().updated({"execution.backend": "auto"}), "ddp", 2)
    assert [start["step"] for start in run.events("start")] == [0, 2]
    for key, expected in json.loads((stored / "unbroken.json").read_text()).items():
        assert curve(run, key) == pytest.approx(expected, rel=1e-4), key


def test_it_is_shown_reported_and_exported(stored):
    run = RunFolder.open(stored / "run")
    status = launcher.status(run.path)
    backend = "single" if checkpoints.read_state(checkpoints.latest_checkpoint(run)).format == 1 else "fsdp"
    assert (status["state"], status["step"], run.read_plan().backend) == ("stopped", 2, backend)
    for words in (["report", str(run.path)], ["export", str(run.path), "--merge"]):
        assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    assert "Training loss" in (run.path / "report.html").read_text()
    assert (run.path / "exports/step-000002-merged/model.safetensors").is_file()


def test_its_checkpoint_still_opens_once_its_best_step_is_rewritten(stored):
    checkpoint = checkpoints.latest_checkpoint(RunFolder.open(stored / "run"))
    state = checkpoints.read_state(checkpoint).model_copy(update={"best": checkpoints.Best(step=2, score=1)})
    checkpoints.write_state(checkpoint, state)
    assert verify(checkpoint) == state


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_moe", "gemma3"])
def test_a_run_keeps_the_names_the_adapters_and_the_quantization_that_it_began_with(tmp_path, model_type):
    """Those have changed for multimodal checkpoints and for MoE models."""
    folder = copy_of_stored("format-1-families", tmp_path) / model_type
    job = RunFolder.open(folder / "run").read_job()
    launch(job, stop_at=2)
    run = launch(job)
    for key, expected in json.loads((folder / "unbroken.json").read_text()).items():
        assert curve(run, key) == pytest.approx(expected, rel=1e-4), key
    assert json.loads((run.final / "training_config.json").read_text())["model"]["legacy"]


@pytest.mark.parametrize("name", ["format-2", "format-3"])
def test_its_checksums_and_its_record_still_hold(tmp_path, name):
    folder = copy_of_stored(name, tmp_path)
    run = RunFolder.open(folder / "run")
    checkpoint = checkpoints.checkpoint_path(run, 2)
    assert verify(checkpoint).base_model == fingerprint(starting_files(run.read_job(), run)) != {}
    damaged = shutil.copytree(checkpoint, tmp_path / "damaged")
    flip_bit(damaged / "part-0000-0000.safetensors")
    with pytest.raises(checkpoints.DamagedCheckpoint, match="fails its checksum"):
        verify(damaged)
    clear_run(run)
    assert [name for name in contents(run.path) if not name.startswith(".")] == []


@pytest.mark.parametrize("name", [name if name == "format-1/run" else slow(name) for name in RUNS])
def test_every_command_works_on_it_under_a_cap_on_memory_before_and_after_it_finishes(
    tmp_path, data_cache, name
):
    release, _, inner = name.partition("/")
    run = RunFolder.open(copy_of_stored(release, tmp_path) / inner)
    tried = in_new_process(try_every_command, run.path, data_cache)
    changes = {"execution.backend": "auto", "execution.processes_per_node": "auto"}
    launch(run.read_job().updated(changes | {"checkpoint.accept_corrections": True}), before=cap_memory)
    succeeds("train", run.job_file)
    in_new_process(try_every_command, run.path, data_cache)
    takes_no_run = {"hardware", "doctor", "cache", "import", "schema", "sweep"}
    # `submit` makes the checks of `train`, and then needs the cluster of `tests/slurm`.
    assert {*tried, "train", "submit", *takes_no_run} == COMMANDS.keys()


def test_a_resume_of_an_earlier_16_bit_lora_run_names_the_change_in_rounding(tmp_path):
    run = RunFolder.open(copy_of_stored("format-2", tmp_path) / "run")
    checkpoint = checkpoints.checkpoint_path(run, 2)
    checkpoints.write_state(
        checkpoint, checkpoints.read_state(checkpoint).model_copy(update={"precision": "bf16"})
    )
    keys = {
        "execution.backend": "auto",
        "execution.processes_per_node": "auto",
        "execution.precision": "bf16",
    }
    launch(run.read_job().updated(keys), stop_at=3)
    launch(run.read_job())
    assert run.rank_log(0).read_text().count("rounded part of the adapter's output away") == 1


def test_a_resume_names_the_change_in_dynamic_rope_only_where_an_example_is_long_enough(tmp_path):
    run = RunFolder.open(copy_of_stored("format-2", tmp_path) / "run")
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    job = run.read_job().updated({"model.config": {"rope_parameters": rope, "max_position_embeddings": 64}})
    state, spec = checkpoints.newest_state(run), model_spec(job)
    assert [len(list(corrected_computations(state, job, spec, longest))) for longest in (64, 65)] == [0, 1]


def test_a_run_that_began_from_an_adapter_without_a_copy_takes_one_and_keeps_its_curve(tmp_path):
    """It began without its parent's `model.config`, and goes on so."""
    folder = copy_of_stored("format-2-continued", tmp_path)
    parent, run = RunFolder.open(folder / "sft"), RunFolder.open(folder / "dpo")
    launch(run.read_job(), stop_at=3)
    shutil.rmtree(parent.path)
    launch(run.read_job())
    assert curve(run) == pytest.approx(json.loads((folder / "unbroken.json").read_text())["loss"], rel=1e-4)
    assert launcher.evaluate(run.path) == pytest.approx(run.evaluations()[4], abs=1e-5)


def test_such_a_run_is_refused_once_its_parent_has_changed_and_takes_no_copy(tmp_path):
    folder = copy_of_stored("format-2-continued", tmp_path)
    parent, run = RunFolder.open(folder / "sft"), RunFolder.open(folder / "dpo")
    launch(parent.read_job().updated({"train.max_steps": 3}))
    assert "has changed" in failure(run.read_job())
    assert "has changed" in refusal("eval", run.path)
    assert not run.starting_model.exists()


def test_a_job_without_an_output_keeps_its_folder():
    job = load_job(None, {"lora.r": 8, "train.seed": 1}, model="org/model", data="org/data")
    assert Path(job.output).name == "train_causal-lm_bfa28b5c"
