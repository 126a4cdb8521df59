"""Reading a job."""

import json

import pytest

from shardrun.trainer.config.identity import changed_keys
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError

LEAST = "model: {name: org/model}\ndata: {train: rows.jsonl}\n"


def job_from(folder, text="", *overrides):
    (folder / "job.yaml").write_text(LEAST + text)
    return load_job(folder / "job.yaml", overrides)


def test_values_that_yaml_1_1_misreads_mean_what_was_typed(tmp_path):
    job = job_from(
        tmp_path, "train: {learning_rate: 2e-4}\nslurm: {time: 4:00:00, account: 007}\nname: 1.10\n"
    )
    assert (job.learning_rate, job.slurm.time, job.slurm.account, job.name) == (
        2e-4,
        "4:00:00",
        "007",
        "1.10",
    )
    job = job_from(tmp_path, "", "slurm.time=4:00:00", "data.labels=[no, yes, 1]", "data.system=Note: be #1")
    assert (job.slurm.time, job.data.labels, job.data.system) == (
        "4:00:00",
        ["no", "yes", "1"],
        "Note: be #1",
    )


def test_a_job_comes_back_from_its_run_folder_unchanged(tmp_path):
    overrides = [
        "name=1e3",
        "lora=false",
        "slurm.time=1:30:00",
        "data.system=null\n$(x) é",
        "eval.hooks=[bleu]",
    ]
    job = job_from(tmp_path, "output: out\n", *overrides)
    RunFolder.of(job).write_job(job)
    assert RunFolder.of(job).read_job() == job


def test_paths_follow_the_file_and_overrides_the_shell(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    monkeypatch.chdir(tmp_path)
    job = job_from(tmp_path / "jobs", "output: out\n", "data.eval=held.csv", "data.test=org/set")
    assert job.data.train[0].path == str(tmp_path / "jobs/rows.jsonl")
    assert (job.output, job.name) == (str(tmp_path / "jobs/out"), "out")
    assert [job.data.eval[0].path, job.data.test[0].path] == [str(tmp_path / "held.csv"), "org/set"]


@pytest.mark.parametrize(
    "hooks", ["own.py:score", "[bleu, own.py:score]", "[{name: own.py:score, limit: 2}]"]
)
def test_a_hooks_file_and_an_adapters_base_are_found_from_the_job_file(hooks, tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    (tmp_path / "own.py").touch()
    (tmp_path / "job.yaml").write_text(
        f"model: {{name: org/adapter, base: base}}\ndata: {{train: rows.jsonl}}\neval:\n  hooks: {hooks}"
    )
    job = load_job(tmp_path / "job.yaml")
    assert (job.model.base, job.eval.hooks[-1].name) == (str(tmp_path / "base"), f"{tmp_path}/own.py:score")
    monkeypatch.chdir(tmp_path / "base")
    (tmp_path / "base/own.py").touch()
    assert load_job(tmp_path / "job.yaml").eval.hooks[-1].name == f"{tmp_path}/base/own.py:score"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.learning_rte=1", "Unknown key train.learning_rte. Did you mean train.learning_rate?"),
        ("epochs=3", "Did you mean train.epochs?"),
        ("train.lr=1", "Did you mean train.learning_rate?"),
        ("trian.epochs=1", "Did you mean train?"),
        ("train.epochs=0", "train.epochs should be greater than 0"),
        ("train.max_steps=true", "train.max_steps should be a number"),
        ("execution.backend=zero4", "'zero3'"),
        ("checkpoint.every=often", "a duration such as 15m"),
        ("execution.memory_limit=40", "a size such as 40GB"),
        ("data.columns.promt=q", "Unknown role data.columns.promt"),
        ("train", "Write key=value"),
        ("train.betas=[0.9", "The value of train.betas"),
    ],
)
def test_a_bad_key_is_named_with_its_remedy(tmp_path, override, words):
    with pytest.raises(UserError) as error:
        job_from(tmp_path, "", override)
    assert words in str(error.value)


def test_a_key_given_twice_is_refused_with_its_line(tmp_path):
    with pytest.raises(UserError, match=r"line 3.*'data' is given twice"):
        job_from(tmp_path, "data: {eval_size: 0}\n")


def test_lora_is_on_for_the_tasks_that_write_text(tmp_path):
    assert job_from(tmp_path).learning_rate == 2e-4
    assert job_from(tmp_path, "task: text-classification").lora is None
    assert job_from(tmp_path, "task: text-classification", "lora.r=4").lora.r == 4
    with pytest.raises(UserError, match="lora=true"):
        job_from(tmp_path, "lora: false", "model.quantization=4bit")


def test_the_default_folder_follows_what_is_learned_and_nothing_else(tmp_path):
    job = job_from(tmp_path)
    for free in (
        "execution.backend=fsdp",
        "train.max_steps=9",
        "checkpoint.keep=1",
        "train.learning_rate=2e-4",
    ):
        other = job_from(tmp_path, "", free)
        assert (other.output, changed_keys(job, other)) == (job.output, [])
    for fixed in ("train.seed=1", "lora=false", "lora.r=8", "data.shuffle=false", "data.train.weight=2"):
        other = job_from(tmp_path, "", fixed)
        assert other.output != job.output
        assert fixed.startswith(changed_keys(job, other)[0].split()[0])


def test_a_json_job_is_read_too(tmp_path):
    (tmp_path / "job.json").write_text(
        json.dumps({"model": {"name": "a/b"}, "data": {"train": ["c/d"]}}, indent="\t")
    )
    assert load_job(tmp_path / "job.json").data.train[0].path == "c/d"
