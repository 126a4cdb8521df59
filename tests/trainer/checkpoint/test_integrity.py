"""Damaged checkpoints and caches, and changed base models, never pass for sound ones."""

import json
import random
import shutil
from functools import partial

import pytest

from shardrun.trainer.checkpoint import integrity
from shardrun.trainer.checkpoint.base_model import fingerprint
from shardrun.trainer.checkpoint.folder import checkpoint_path, read_state, saved_steps
from shardrun.trainer.config.model_files import ModelFiles
from shardrun.trainer.run import cache
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError
from support.commands import command, contents, flip_bit, refusal, succeeds
from support.ranks import faults
from support.runs import (
    assert_same_curve,
    assert_same_weights,
    failure,
    final_weights,
    finish,
    launch,
    start,
    tiny_job,
)
from support.tiny import make_model


@pytest.fixture(scope="module")
def originals(chats, tmp_path_factory):
    """A folder with a model, a cache and a run stopped at step 4; a copy of it; and the same job left to finish."""
    home = tmp_path_factory.mktemp("integrity")
    keys = {
        "train__max_steps": 6,
        "checkpoint__every": 2,
        "data__eval_size": 2,
        "eval__every": 2,
        "lora__r": 2,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDRUN_CACHE", str(home / "live/cache"))
        job = tiny_job(make_model(home / "live/model"), chats, home / "live/run", **keys)
        whole = launch(job.updated({"output": str(home / "whole")}))
        launch(job, stop_at=4)
    return job, shutil.copytree(home / "live", home / "spare"), whole


@pytest.fixture
def job(originals, monkeypatch):
    job, spare, _ = originals
    restore(spare)
    monkeypatch.setenv("SHARDRUN_CACHE", str(spare.with_name("live") / "cache"))
    return job


@pytest.fixture
def whole(originals):
    return originals[2]


def restore(spare):
    shutil.rmtree(spare.with_name("live"))
    return shutil.copytree(spare, spare.with_name("live"))


def weights_file(run, step):
    return checkpoint_path(run, step) / "part-0000-0000.safetensors"


def test_a_flipped_bit_is_named_and_the_checkpoint_before_is_used(job, whole, tmp_path):
    run = RunFolder.of(job)
    flip_bit(weights_file(run, 4))
    finding = f"{checkpoint_path(run, 4)} is damaged: part-0000-0000.safetensors fails its checksum"
    assert finding in refusal("export", run.path, "--checkpoint", 4)
    assert finding in refusal("train", run.job_file, "--from", checkpoint_path(run, 4))
    assert finding in succeeds("export", run.path, "--out", tmp_path / "ex")
    assert json.loads((tmp_path / "ex/metrics.json").read_text())["step"] == 2

    launch(job, "ddp", 2, before=partial(faults.list_checksummed_files, tmp_path / "read"))
    assert finding in run.rank_log(0).read_text()
    assert run.events("start")[-1]["step"] == 2
    assert_same_curve(run, whole)
    assert len(list(run.checkpoints.glob("damaged-*/step-000004/part-*"))) == 2
    read = (tmp_path / "read").read_text().splitlines()
    assert len(read) == len(set(read)), "the ranks share out the files"
    assert str(weights_file(run, 2)) in read


def test_with_no_sound_checkpoint_left_nothing_is_trained_or_moved(job):
    run = RunFolder.of(job)
    weights_file(run, 4).unlink()
    (checkpoint_path(run, 2) / "state.json").write_text("12")
    before = contents(run.checkpoints)
    text = refusal("train", run.job_file)
    assert all(
        words in text for words in ("safetensors is missing", "state.json cannot be read", "--restart")
    )
    assert contents(run.checkpoints) == before


def test_no_bit_of_a_state_can_change_what_is_read(job):
    folder = checkpoint_path(RunFolder.of(job), 4)
    state, draw, refused = read_state(folder), random.Random(0), 0
    for position in draw.sample(range((folder / "state.json").stat().st_size), 600):
        bit = draw.randrange(8)
        flip_bit(folder / "state.json", position, bit)
        try:
            assert read_state(folder) == state
        except UserError:
            refused += 1
        flip_bit(folder / "state.json", position, bit)
    assert refused > 550


def test_a_damaged_best_checkpoint_is_named_before_training(job):
    run, best = RunFolder.of(job), {"eval.best": "loss", "eval.greater_is_better": True, "eval.every": 1}
    job = job.updated(best | {"output": str(run.path.with_name("best")), "data.eval": job.data.train[0].path})
    run = launch(job, stop_at=3)
    assert read_state(checkpoint_path(run, 3)).best.step == 1
    flip_bit(weights_file(run, 1))
    log = launch(job).rank_log(0).read_text()
    assert log.index("step-000001 is damaged") < log.index("Resuming from step 3")
    assert json.loads((run.final / "metrics.json").read_text())["step"] == 4


def test_a_changed_base_model_is_refused(job, whole, tmp_path):
    run, file = RunFolder.of(job), RunFolder.of(job).path.with_name("model") / "model.safetensors"
    bare = shutil.copytree(whole.path, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    original = file.read_bytes()
    shutil.copy(make_model(tmp_path / "other", seed=1) / file.name, file)
    assert f"{file} has changed" in failure(job)
    assert f"{file} has changed" in refusal("train", run.job_file)
    for folder in (run.path, whole.path, bare):
        for name, *flags in (["eval"], ["eval", "--base"], ["predict", "a"], ["export", "--merge"]):
            assert f"{file} has changed" in refusal(name, folder, *flags)
    file.write_bytes(original)
    config = file.with_name("config.json")
    values = json.loads(config.read_text())
    config.write_text(json.dumps(values | {"rms_norm_eps": 0.1}))
    assert f"{config} has changed" in refusal("export", run.path)
    config.write_text(json.dumps(values | {"transformers_version": "9"}))
    succeeds("export", run.path)


def test_large_weights_are_read_once_until_they_are_written_again(tmp_path, monkeypatch):
    folder = make_model(tmp_path / "model", vocab_size=2**13)
    files, read = ModelFiles(str(folder), None, folder), []
    monkeypatch.setattr(
        cache, "file_checksum", lambda path: read.append(path) or integrity.file_checksum(path)
    )
    first = fingerprint(files)
    assert (fingerprint(files), len(read)) == (first, 1)
    flip_bit(folder / "model.safetensors")
    assert fingerprint(files) != first
    assert (fingerprint(ModelFiles("org/model", "a" * 40, folder)), len(read)) == ({"commit": "a" * 40}, 2)


def test_a_damaged_cache_is_prepared_again(job, whole):
    (tokens,) = cache.cache_root().glob("data/*/train/tokens")
    original = tokens.read_bytes()
    tokens.write_bytes(bytes(2000) + original[2000:])
    assert "is damaged, so it is prepared again" in succeeds("train", RunFolder.of(job).job_file)
    assert tokens.read_bytes() == original
    assert_same_curve(RunFolder.of(job), whole)


def test_damaged_final_weights_are_not_scored_or_pushed(job, whole, tmp_path):
    run = RunFolder(shutil.copytree(whole.path, tmp_path / "run"))
    flip_bit(run.final / "adapter_model.safetensors")
    for name in ("eval", "export"):
        assert "adapter_model.safetensors is damaged" in refusal(name, run.path)
    succeeds("export", run.path, "--out", tmp_path / "ex")
    assert (tmp_path / "ex/adapter_model.safetensors").read_bytes() == contents(whole.final)[
        "adapter_model.safetensors"
    ]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("metrics.jsonl", "12\n", "line {line}: this is not an event"),
        ("status.json", "[]", "does not hold a JSON object"),
        ("status.json", '{"step": "four"}', "step has a wrong value"),
    ],
)
def test_a_stray_value_in_a_runs_files_is_named(job, name, text, cause):
    run = RunFolder.of(job)
    before = run.metrics_file.read_text() if name == "metrics.jsonl" else ""
    (run.path / name).write_text(before + text)
    cause = cause.format(line=before.count("\n") + 1)
    for words in (["status", run.path], ["report", run.path], ["train", run.job_file]):
        status, said = command(*words)
        assert (status, name in said, cause in said) == (2, True, True), said


def test_a_changed_curve_is_restored_from_the_checkpoint(job, whole):
    run = RunFolder.of(job)
    changed = run.metrics_file.read_text().replace('"step": 1, "loss": ', '"step": 1, "loss": 1')
    run.metrics_file.write_text(changed)
    assert_same_curve(launch(job), whole)
    assert (run.path / "kept/metrics.jsonl").read_text().startswith(changed)


@pytest.mark.slow
def test_one_damaged_byte_never_gives_another_curve(job, whole, originals):
    """Each file that a resume reads is damaged in turn, at a seeded place. The job is the user's own input."""
    run, spare, draw, resumed = RunFolder.of(job), originals[1], random.Random(0), 0
    patterns = [
        "run/checkpoints/step-000004/*", "run/*.json*", "model/model.safetensors", "model/config.json",
        "cache/data/*/*.json", "cache/data/*/train/[tli][oan]*", "cache/data/*/eval/index",
    ]  # fmt: skip
    names = [file.relative_to(spare) for pattern in patterns for file in sorted(spare.glob(pattern))]
    assert len(names) >= 15
    for name in names:
        file = restore(spare) / name
        flip_bit(file, draw.randrange(file.stat().st_size), draw.randrange(8))
        (status,) = finish(start(job))
        assert status in (0, 2), (name, run.rank_log(0).read_text()[-2000:])
        if status == 0:
            resumed += 1
            assert_same_curve(run, whole, 1e-6)
            assert_same_weights(final_weights(run), final_weights(whole), 1e-6)
            assert run.evaluations() == whole.evaluations(), name
            assert saved_steps(run) == [4, 6]
    assert resumed >= len(names) - 4, "only the model, the status and the plan are beyond repair"
