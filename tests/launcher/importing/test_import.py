import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from shardrun.launcher.cli import app
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job_file import load_job

AXOLOTL = "base_model: a/b\ndatasets: [{path: c/d}]\n"
FACTORY = "model_name_or_path: a/b\ndataset: mine\n"
TRL = "model_name_or_path: a/b\ndataset_name: c/d\n"

# Worked out from each file, for 8 GPUs and examples of 256 tokens.
PUBLIC = {
    "axolotl/*fft-8b*": (1 * 8 * 8 * 8192 // 256, None, "none", 2e-5, "adamw"),
    "axolotl/*-lora-8b*": (2 * 4 * 8 * 4096 // 256, (32, 16), "8bit", 2e-4, "adamw-8bit"),
    "axolotl/*70b*": (1 * 4 * 8, (8, 16), "4bit", 1e-5, "adamw"),
    "llamafactory/*full*": (1 * 2 * 8, None, "none", 1e-5, "adamw"),
    "llamafactory/*_lora*": (1 * 8 * 8, (8, 16), "none", 1e-4, "adamw"),
    "llamafactory/*qlora*": (1 * 8 * 8, (8, 16), "4bit", 1e-4, "adamw"),
    "trl/*full*": (16 * 1 * 8, None, "none", 2e-5, "adamw"),
    "trl/*-lora*": (4 * 128 * 8, (64, 16), "none", 2e-5, "adamw"),
    "trl/*qlora*": (4 * 2 * 8, (16, 16), "4bit", 2e-4, "adamw"),
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(*words):
    return CliRunner().invoke(app, ["import", *map(str, words)], catch_exceptions=False)


def imported(source, *words):
    if isinstance(source, str):
        Path("theirs.yaml").write_text(source)
        source = "theirs.yaml"
    account = json.loads(invoke(source, "--out", "jobs/job.yaml", "--json", *words).stdout)
    return load_job("jobs/job.yaml"), account


@pytest.mark.parametrize("pattern", PUBLIC)
def test_public_files_become_jobs_and_every_key_is_accounted_for(pattern, test_data):
    (file,) = (test_data / "configs").glob(pattern)
    job, account = imported(file, "--gpus", 8, "--example-tokens", 256)
    lora = job.lora and (job.lora.r, job.lora.alpha)
    found = (
        job.train.global_batch_size,
        lora,
        job.model.quantization,
        job.learning_rate,
        job.train.optimizer,
    )
    assert found == PUBLIC[pattern]
    assert (job.train.schedule, job.train.warmup_ratio, job.export.hub) == ("cosine", 0.1, None)
    source = yaml.safe_load(file.read_text())
    listed = [key for part in ("carried", "unnecessary", "not_carried") for key in account[part]]
    assert sorted(key for key in listed if "." not in key) == sorted(source)
    assert not [key for key, reason in account["not_carried"].items() if "no such setting" in reason]
    assert ("push_to_hub" in account["not_carried"]) == ("push_to_hub" in source)
    if "chat_template" in source:
        assert Path(job.model.chat_template).read_text() == source["chat_template"]


def test_the_handbooks_mixers(test_data):
    job, _ = imported(*(test_data / "configs").glob("trl/*-lora*"))
    assert [source.split for source in job.data.train + job.data.eval] == ["train_sft", "test_sft"]
    assert (job.eval.every, job.data.train_on, job.report_to) == ("epoch", "all", ["tensorboard"])


def test_a_silent_file_gets_its_own_tools_defaults():
    job, account = imported(TRL)
    train = job.train
    assert (train.global_batch_size, train.epochs, train.schedule, train.warmup_ratio) == (8, 3, "linear", 0)
    assert (job.lora, job.data.max_length, job.data.eval_size) == (None, 1024, 0)
    assert "--gpus" in account["notes"][-1]


def test_local_files_and_columns_are_found_from_the_new_job(tmp_path):
    job, account = imported(
        "base_model: a/b\nadapter: qlora\nsample_packing: no\nuse_wandb: off\nwandb_project: p\ndatasets:\n"
        "- {path: json, data_files: [x.jsonl], shards: 2, type: {field_instruction: q, field_output: a, format: f}}"
    )
    (source,) = job.data.train
    assert (source.path, source.columns) == (str(tmp_path / "x.jsonl"), {"prompt": ["q"], "response": "a"})
    assert (job.model.quantization, job.report_to, job.train.global_batch_size) == ("4bit", [], 1)
    assert account["not_carried"].keys() == {"datasets.0.shards", "datasets.0.type.format", "wandb_project"}


def test_llamafactory_names_are_looked_up_in_its_catalogue(tmp_path):
    Path("data").mkdir()
    mine = {"file_name": "m.json", "columns": {"prompt": "q", "response": "a", "history": "h"}}
    Path("data/dataset_info.json").write_text(json.dumps({"mine": mine, "hub": {"hf_hub_url": "c/d"}}))
    job, account = imported(FACTORY + "eval_dataset: hub, lost\nlora_rank: 4\nmask_history: true")
    paths = [source.path for source in job.data.train + job.data.eval]
    assert paths == [str(tmp_path / "data/m.json"), "c/d", str(tmp_path / "data/lost.json")]
    assert (job.lora.alpha, job.data.train_on, job.learning_rate) == (8, "last", 5e-5)
    assert "dataset.mine.columns.history" in account["not_carried"]
    assert "lost" in account["notes"][0]


def test_the_printed_job_loads_and_holds_no_token():
    Path("theirs.yaml").write_text(
        TRL + 'hub_token: hf_private\noptim: "lion\\nlora: true"\nneftune_noise_alpha: 5'
    )
    result = invoke("theirs.yaml")
    Path("job.yaml").write_text(result.stdout)
    assert load_job("job.yaml").lora is None
    assert "hf_private" not in result.stdout + result.stderr
    assert all(key in result.stderr for key in ("hub_token", "optim", "neftune_noise_alpha"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AXOLOTL + "rl: dpo", "preference"),
        (FACTORY + "stage: kto", "preference"),
        (TRL + "beta: 0.01", "preference"),
        (TRL + "loss_type: sigmoid", "preference"),
        (FACTORY + "finetuning_type: freeze", "Use lora or full"),
        (AXOLOTL + "micro_batch_size: lots", "micro_batch_size should be a number"),
        (AXOLOTL + "learning_rate: -1", "train.learning_rate"),
        ("base_model: a/b\ndatasets: [{type: alpaca}]", "datasets.0 has no path"),
        ("model_name_or_path: a/b", "no training data"),
        ("model: a/b\ndata: {train: c}", "shardrun job already"),
        ("zero_optimization: {stage: 2}", "not a job of"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(UserError, match=message):
        imported(text)
    assert not Path("jobs").exists()


def test_a_file_is_never_overwritten():
    Path("theirs.yaml").write_text(TRL)
    with pytest.raises(UserError, match="exists"):
        invoke("theirs.yaml", "--out", "theirs.yaml")
    assert Path("theirs.yaml").read_text() == TRL
