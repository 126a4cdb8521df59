"""What an imported job adapts and starts from, and that a key listed as carried over has an effect."""

from pathlib import Path

import pytest
import yaml

from shardrun.launcher.importing.conversion import convert, write_job
from shardrun.trainer.config.job import Lora
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.model.skeleton import build_skeleton
from shardrun.trainer.resolving.spec import model_spec
from shardrun.trainer.util.errors import UserError

AXOLOTL = "base_model: {}\ndatasets: [c/d]\nadapter: lora\n"
FACTORY = "model_name_or_path: {}\ndataset: mine\n"
TRL = "model_name_or_path: {}\ndataset_name: c/d\nuse_peft: true\n"
EXPERTS = "lora_target_parameters: [experts.gate_up_proj, experts.down_proj]\n"
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def translated(text):
    Path("theirs.yaml").write_text(text)
    return convert(Path("theirs.yaml"), out=Path("jobs/job.yaml"))


def imported(text):
    translation = translated(text)
    write_job(translation, Path("jobs/job.yaml"))
    return load_job("jobs/job.yaml"), translation


def ranks_of_adapters(job):
    """Maps the name of each adapted module, or of each adapted matrix of the experts, to its rank."""
    return {
        getattr(module, "parameter_name", path.rpartition(".")[2]): module.r["default"]
        for path, module in build_skeleton(model_spec(job)).named_modules()
        if hasattr(module, "lora_A")
    }


@pytest.mark.parametrize(
    "source",
    [
        FACTORY + "adapter_name_or_path: adapter\nlora_rank: 4\nuse_dora: true",
        AXOLOTL + "lora_model_dir: adapter\nlora_r: 4\npeft_use_dora: true",
    ],
)
def test_a_continued_adapter_keeps_its_settings_and_gets_the_named_base(source, tmp_path):
    Path("adapter").mkdir()
    Path("base").mkdir()
    job, translation = imported(source.format("base"))
    assert (job.model.name, job.model.base) == (str(tmp_path / "adapter"), str(tmp_path / "base"))
    assert translation.job["lora"] is True and job.lora == Lora()
    assert len(translation.unnecessary) == 2 and not translation.not_carried


@pytest.mark.parametrize("new", [True, False])
def test_dpo_starts_from_the_adapter_against_llamafactorys_own_reference(new):
    keys = f"stage: dpo\nadapter_name_or_path: e/f\ncreate_new_adapter: {new}\nlora_rank: 4"
    job, _ = imported(FACTORY.format("a/b") + keys)
    assert (job.model.name, job.model.base, job.lora.fresh) == ("e/f", "a/b", new)
    reference = job.objective.reference
    assert (job.lora.r, reference and reference.name) == ((4, None) if new else (Lora().r, "a/b"))


def test_the_linear_layers_and_the_named_modules_are_both_adapted(tiny_llama):
    job, _ = imported(AXOLOTL.format(tiny_llama) + "lora_target_linear: true\nlora_target_modules: [lm_head]")
    assert ranks_of_adapters(job).keys() == ATTENTION | {"gate_proj", "up_proj", "down_proj", "lm_head"}


@pytest.mark.parametrize(
    ("model_type", "source", "adapted"),
    [
        (
            "qwen3_moe",
            AXOLOTL + EXPERTS + "lora_target_modules: [q_proj]",
            {"q_proj", "gate_up_proj", "down_proj"},
        ),
        ("gpt_oss", AXOLOTL + "lora_target_parameters: [mlp.experts.down_proj]", {"down_proj"}),
        ("gpt_oss", AXOLOTL + "lora_target_linear: true", ATTENTION),
        ("gpt_oss", TRL + "lora_target_modules: all-linear\nlora_dropout: 0", ATTENTION),
        (
            "gpt_oss",
            TRL + EXPERTS + "lora_target_modules: all-linear",
            ATTENTION | {"gate_up_proj", "down_proj"},
        ),
        ("qwen3_moe", FACTORY + "lora_target: all", ATTENTION),
        ("qwen3_moe", FACTORY + "lora_target: gate_proj,up_proj,down_proj", {"gate_up_proj", "down_proj"}),
    ],
)
def test_experts_are_adapted_where_the_other_tool_adapts_them(model_type, source, adapted, family):
    job, _ = imported(source.format(family(model_type)))
    assert ranks_of_adapters(job) == dict.fromkeys(adapted, job.lora.r)


def other_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value * 2 if value > 0 else 2
    return value[1:] or ["other"] if isinstance(value, list) else "other"


RIVALS = """
warmup_steps: 5
warmup_ratio: 0.2
eval_strategy: epoch
evaluation_strategy: steps
eval_steps: 9
early_stopping_patience: 2
early_stopping_steps: 3
load_best_model_at_end: true
greater_is_better: true
learning_rate: 0.001
cosine_min_lr_ratio: 0.1
lr_scheduler_kwargs: {min_lr: 0.00001}
run_name: one
adam_beta1: 0.4
"""


@pytest.mark.parametrize(
    "source",
    [
        AXOLOTL + "val_set_size: 0.1\nbatch_size: 8\nmicro_batch_size: 2\nwandb_name: two\noptimizer: sgd\n"
        "lora_target_linear: true\nlora_target_modules: [lm_head]\nrl: dpo\nrl_beta: 0.2\ndpo_beta: 0.3",
        AXOLOTL + "lora_model_dir: e/f\nlora_r: 4\nrevision_of_model: v1\nlr_scheduler: constant",
        FACTORY + "stage: dpo\nval_size: 9\nref_model: e/f\nref_model_adapters: g/h\nuse_rslora: true",
        TRL
        + "max_length: 64\nmax_seq_length: 32\nlora_target_modules: [q_proj]\nlora_dropout: 0.1\n"
        + EXPERTS,
    ],
)
def test_a_key_that_is_listed_as_carried_over_decides_something_in_the_job(source):
    values = yaml.safe_load(source.format("a/b") + RIVALS)
    translation, idle = translated(yaml.safe_dump(values)), []
    for key in translation.carried:
        try:
            if translated(yaml.safe_dump(values | {key: other_value(values[key])})).job == translation.job:
                idle.append(key)
        except UserError:
            continue
    assert len(translation.carried) > 5 and not idle
