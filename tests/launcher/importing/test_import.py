import json
from operator import attrgetter
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from shardrun.launcher.cli import app
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.model.skeleton import build_skeleton
from shardrun.trainer.resolving.spec import model_spec
from shardrun.trainer.util.errors import UserError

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


@pytest.mark.parametrize(
    ("row", "trained"), [({"prompt": "a", "completion": "b"}, "replies"), ({"text": "a"}, "all")]
)
def test_trls_default_of_what_is_trained_follows_the_columns(row, trained):
    Path("rows.jsonl").write_text(json.dumps(row))
    assert imported("model_name_or_path: a/b\ndataset_name: rows.jsonl")[0].data.train_on == trained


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
        (AXOLOTL + "rl: grpo", "own samples"),
        (AXOLOTL + "process_reward_model: true", "each step"),
        (FACTORY + "stage: ppo", "own samples"),
        (FACTORY + "stage: stf", "Use sft, pt, dpo, kto or rm"),
        (FACTORY + "stage: dpo\npref_loss: kto_pair", "Use sigmoid, ipo, hinge"),
        (TRL + "beta: 0.01\nnum_generations: 8", "own samples"),
        (TRL + "loss_type: discopop", "Use sigmoid, ipo, hinge"),
        (TRL + "loss_type: [sigmoid, sft]\nloss_weights: [1]", "for each of loss_type"),
        (TRL + "cpo_alpha: 1", "only SimPO"),
        (FACTORY + "finetuning_type: oft", "Use lora, full or freeze"),
        (AXOLOTL + "micro_batch_size: lots", "micro_batch_size should be a number"),
        (AXOLOTL + "learning_rate: -1", "train.learning_rate"),
        ("base_model: a/b\ndatasets: [{type: alpaca}]", "datasets.0 has no path"),
        ("model_name_or_path: a/b", "no training data"),
        (FACTORY + "adapter_name_or_path: e/f, g/h", "names 2 adapters"),
        (FACTORY + "adapter_name_or_path: e/f\nfinetuning_type: full", "cannot start from an adapter"),
        ("model: a/b\npeft_config: {name: lora}\ntrain_dataset: c.jsonl", "LLaMA-Factory's v1 trainer"),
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


@pytest.mark.parametrize(
    "source",
    [
        AXOLOTL + "adapter: lora\nlora_r: 64\nlora_alpha: 16\npeft_use_rslora: true\n",
        FACTORY + "finetuning_type: lora\nlora_rank: 64\nlora_alpha: 16\nuse_rslora: true\n",
        TRL + "use_peft: true\nlora_r: 64\nlora_alpha: 16\nuse_rslora: true\n",
    ],
)
def test_rslora_keeps_its_scale(source):
    job, account = imported(source)
    assert (job.lora.variant, job.lora.alpha, job.lora.r) == ("rslora", 16, 64)
    assert not any("rslora" in key for key in account["not_carried"])
    Path("jobs/job.yaml").unlink()
    both = imported(source + "use_dora: true\n")[0].lora
    assert (both.variant, both.alpha / both.r) == ("dora", 16 / 64**0.5)


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (AXOLOTL + "early_stopping_patience: 3\nval_set_size: 0.1", {"eval.patience": 3}),
        (FACTORY + "early_stopping_steps: 2\nval_size: 10", {"eval.patience": 2}),
        (AXOLOTL + "learning_rate: 2e-4\ncosine_min_lr_ratio: 0.1", {"train.min_learning_rate": 2e-5}),
        (
            TRL + "lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs: '{\"min_lr\": 1e-6}'",
            {"train.schedule": "cosine", "train.min_learning_rate": 1e-6},
        ),
        (
            FACTORY + "lr_scheduler_type: warmup_stable_decay\n"
            "lr_scheduler_kwargs: {num_decay_steps: 7, min_lr_ratio: 0.5, decay_type: cosine}",
            {"train.schedule": "wsd", "train.decay_steps": 7, "train.min_learning_rate": 2.5e-5},
        ),
        (
            AXOLOTL + "adapter: lora\nlora_target_modules: '.*[0-9]{1,2}.mlp'",
            {"lora.targets": ["(?:.*[0-9]{1,2}.mlp)"]},
        ),
    ],
)
def test_patience_schedules_and_patterns_are_carried(source, wanted):
    job, account = imported(source)
    assert {key: attrgetter(key)(job) for key in wanted} == wanted
    assert not account["not_carried"]


@pytest.mark.parametrize(
    "source",
    [
        "base_model: {}\ndatasets: [c/d]\nunfrozen_parameters: [^lm_head.weight$, 'model.layers.[1-9]+.mlp.*']",
        "model_name_or_path: {}\ndataset: mine\nfinetuning_type: freeze\nfreeze_trainable_layers: 1\n"
        "freeze_trainable_modules: mlp\nfreeze_extra_modules: lm_head",
    ],
)
def test_the_same_parameters_stay_frozen(source, tiny_llama):
    model = build_skeleton(model_spec(imported(source.format(tiny_llama))[0]))
    assert {name for name, value in model.named_parameters() if value.requires_grad} == {
        "lm_head.weight",
        *(f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")),
    }


@pytest.mark.parametrize("source", [AXOLOTL + "optimizer: muon\n", FACTORY + "use_muon: true\n"])
def test_a_rate_meant_for_muon_is_not_given_to_adamw(source):
    job, account = imported(source + "learning_rate: 0.02\n")
    assert job.learning_rate <= 2e-4
    assert "muon" in account["not_carried"]["learning_rate"].lower()


@pytest.mark.parametrize(("steps", "warmup"), [(1000, 30), (10000, 100)])
def test_axolotls_default_warmup_is_capped(steps, warmup):
    assert imported(AXOLOTL + f"max_steps: {steps}\n")[0].train.warmup_steps == warmup


def test_axolotls_defaults_that_cannot_be_carried_are_noted():
    notes = " ".join(imported(AXOLOTL)[1]["notes"])
    assert "at most 100 steps" in notes
    assert "drops a row that is longer" in notes


DPO = {"name": "dpo", "beta": 0.1, "loss": "sigmoid", "label_smoothing": 0, "sft_weight": 0}
KTO = {"name": "kto", "beta": 0.1, "desirable_weight": 1, "undesirable_weight": 1}


@pytest.mark.parametrize(
    ("source", "objective", "lost"),
    [
        (
            AXOLOTL + "rl: dpo\nrl_beta: 0.2\nrpo_alpha: 1\ntrain_on_inputs: true",
            DPO | {"beta": 0.2, "sft_weight": 1},
            [],
        ),
        (AXOLOTL + "rl: ipo", DPO | {"loss": "ipo"}, []),
        (
            AXOLOTL + "rl: kto\nmicro_batch_size: 2\nkto_desirable_weight: 2",
            KTO | {"desirable_weight": 2},
            [],
        ),
        (AXOLOTL + "rl: orpo\norpo_alpha: 0.3", {"name": "orpo", "beta": 0.3}, []),
        (AXOLOTL + "rl: orpo\nrl_beta: 0.25\norpo_alpha: 0.3", {"name": "orpo", "beta": 0.25}, []),
        (AXOLOTL + "rl: dpo\nrl_beta: 0.2\ntrl: {beta: 0.4}", DPO | {"beta": 0.4}, ["rl_beta"]),
        (AXOLOTL + "rl: simpo\nsimpo_gamma: 1", {"name": "simpo", "beta": 0.1, "gamma": 1}, ["cpo_alpha"]),
        (AXOLOTL + "reward_model: true\nnum_labels: 1", "bradley-terry", []),
        (
            FACTORY + "stage: dpo\npref_loss: hinge\npref_ftx: 0.5",
            DPO | {"loss": "hinge", "sft_weight": 0.5},
            [],
        ),
        (
            FACTORY + "stage: dpo\nref_model: e/f",
            DPO | {"reference": {"name": "e/f", "quantization": "none"}},
            [],
        ),
        (
            FACTORY + "stage: dpo\npref_loss: simpo\npref_beta: 2",
            {"name": "simpo", "beta": 2, "gamma": 0.5},
            [],
        ),
        (FACTORY + "stage: KTO\nkto_rejected_weight: 3", KTO | {"undesirable_weight": 3}, []),
        (FACTORY + "stage: rm\nlora_dropout: 0.1", "bradley-terry", []),
        (TRL + "beta: 0.01\nmax_prompt_length: 512", DPO | {"beta": 0.01}, ["max_prompt_length"]),
        (
            TRL + "loss_type: [sigmoid, sft]\nloss_weights: [2, 1]\nuse_peft: true",
            DPO | {"sft_weight": 0.5},
            [],
        ),
        (TRL + "beta: 0.05\noutput_dir: out/sft-then-orpo", {"name": "orpo", "beta": 0.05}, []),
        (TRL + "output_dir: out/sft-before-dpo", "sft", []),
        (TRL + "desirable_weight: 2", KTO | {"desirable_weight": 2}, []),
        (TRL + "loss_type: simpo\ncpo_alpha: 0\nbeta: 2", {"name": "simpo", "beta": 2, "gamma": 0.5}, []),
        (
            TRL + "loss_type: sigmoid\nbeta: 10\ngamma_beta_ratio: 0.3",
            {"name": "simpo", "beta": 10, "gamma": 3},
            [],
        ),
        (TRL + "center_rewards_coefficient: 0.01", "bradley-terry", ["center_rewards_coefficient"]),
        (
            TRL + "teacher_model_name_or_path: e/f\nbeta: 1\ntemperature: 0.9",
            {"name": "distill", "teacher": "e/f", "temperature": 1, "divergence": "reverse", "sft_weight": 0},
            ["lmbda"],
        ),
    ],
)
def test_objectives_are_carried_over(source, objective, lost):
    job, account = imported(source)
    assert (job.to_dict()["objective"], list(account["not_carried"])) == (objective, lost)
    assert not (job.lora and job.lora.dropout)
    listed = [key for part in ("carried", "unnecessary", "not_carried") for key in account[part]]
    assert sorted(listed) == sorted({*yaml.safe_load(source), *lost})


def test_the_trainer_of_a_trl_file_can_be_named():
    job, _ = imported(TRL, "--trainer", "reward")
    assert (job.task, job.learning_rate, job.data.train_on) == ("reward-model", 1e-4, "replies")
    with pytest.raises(UserError, match="--trainer is for TRL"):
        imported(AXOLOTL, "--trainer", "dpo")


def test_the_columns_of_preference_data_are_carried_over():
    Path("data").mkdir()
    columns = {"prompt": "q", "chosen": "a", "rejected": "b"}
    Path("data/dataset_info.json").write_text(
        json.dumps({"mine": {"file_name": "m.json", "ranking": True, "columns": columns}})
    )
    assert imported(FACTORY + "stage: dpo")[0].data.train[0].columns == columns | {"prompt": ["q"]}
    Path("jobs/job.yaml").unlink()
    fields = "{field_prompt: q, field_chosen: a, field_rejected: b}"
    job, _ = imported(f"base_model: a/b\nrl: dpo\ndatasets: [{{path: c/d, type: {fields}}}]")
    assert job.data.train[0].columns == columns
