"""Every key takes effect on a continued adapter or is refused, and what PEFT cannot do is refused before step 1."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from shardrun import launcher
from shardrun.trainer.run.folder import RunFolder
from support.commands import refusal, succeeds
from support.preferences import token_rows
from support.runs import assert_same_curve, curve, failure, launch, tiny_job
from support.tiny import make_model, write_rows

OWN_KEYS = [
    "lora.r=4",
    "lora.targets=[q_proj,v_proj]",
    "lora.modules_to_save=[norm]",
    "model.add_tokens=[<a>]",
]


def train(model, data, output):
    keys = ["train.max_steps=2", "train.learning_rate=0.01", "execution.precision=fp32", f"data.eval={data}"]
    return ["train", "--model", model, "--data", data, f"output={output}", *keys]


@pytest.fixture(scope="module")
def sft(tiny_llama, chats, tmp_path_factory):
    folder = tmp_path_factory.mktemp("continued") / "sft"
    succeeds(*train(tiny_llama, chats, folder), *OWN_KEYS)
    return RunFolder(folder)


def peft_adapter(base, folder, **options):
    config = LoraConfig(r=2, task_type="CAUSAL_LM", target_modules=["q_proj"], **options)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "key",
    [
        "lora.r=2", "lora.alpha=3", "lora.dropout=0.1", "lora.targets=[q_proj]", "lora.variant=dora", "lora.bias=all",
        "lora.modules_to_save=[down_proj]", "lora.expert_rank=2", "model.add_tokens=[<b>]",
    ],
)  # fmt: skip
def test_a_key_that_the_adapter_would_ignore_is_refused(sft, chats, tmp_path, key):
    text = refusal(*train(sft.final, chats, tmp_path / "run"), key)
    assert key.partition("=")[0] in text
    assert "lora.fresh=true" in text
    assert not (tmp_path / "run").exists()


def test_the_adapters_own_keys_may_be_repeated(sft, chats, tmp_path):
    succeeds(
        *train(sft.final, chats, tmp_path / "run"), *OWN_KEYS, "lora.targets=['*.v_proj',self_attn.q_proj]"
    )


def test_a_fresh_adapter_starts_where_the_old_one_ended_with_its_own_settings(sft, chats, tmp_path):
    parent, run = shutil.copytree(sft.final, tmp_path / "parent"), RunFolder(tmp_path / "run")
    words = [
        *train(parent, chats, run.path),
        "lora.fresh=true",
        "lora.targets=[up_proj]",
        "model.add_tokens=[<b>]",
    ]
    succeeds(*words[:-1], f"output={tmp_path / 'same'}")
    start = RunFolder(tmp_path / "same").evaluations()[0]["loss"]
    assert start == pytest.approx(sft.evaluations()[2]["loss"], rel=1e-5)
    succeeds(*words, "--stop-at-step", 1)
    shutil.rmtree(parent)
    succeeds(*words)
    config = json.loads((run.final / "adapter_config.json").read_text())
    assert (config["r"], config["target_modules"], bool(config["trainable_token_indices"])) == (
        16,
        ["up_proj"],
        True,
    )
    tokens, by_peft = torch.arange(20, 40)[None], AutoPeftModelForCausalLM.from_pretrained(run.final)
    expected, moved = by_peft(tokens).logits, run.path.rename(tmp_path / "moved")
    assert launcher.evaluate(moved)["loss"] == pytest.approx(
        RunFolder(moved).evaluations()[2]["loss"], rel=1e-5
    )
    merged = AutoModelForCausalLM.from_pretrained(launcher.export(moved, merge=True))
    torch.testing.assert_close(merged(tokens).logits, expected)
    assert "Add --merge" in refusal("export", moved, "--hub", "me/model")


@pytest.mark.slow
def test_a_run_outlives_a_fresh_parent_whose_folder_held_its_base(sft, chats, tmp_path):
    succeeds(*train(sft.final, chats, tmp_path / "fresh"), "lora.fresh=true")
    parent = RunFolder((tmp_path / "fresh").rename(tmp_path / "parent"))
    succeeds(*train(parent.final, chats, tmp_path / "run"))
    shutil.rmtree(parent.path)
    run = RunFolder((tmp_path / "run").rename(tmp_path / "moved"))
    loss = pytest.approx(run.evaluations()[2]["loss"], rel=1e-5)
    assert launcher.evaluate(run.path)["loss"] == loss
    assert launcher.evaluate(run.path, checkpoint=2)["loss"] == loss
    assert launcher.evaluate(launcher.export(run.path, merge=True), data=chats)["loss"] == loss
    assert "Add --merge" in refusal("export", run.path, "--hub", "me/model")
    succeeds(*train(run.final, chats, tmp_path / "next"))
    assert RunFolder(tmp_path / "next").evaluations()[0]["loss"] == loss


def test_a_fresh_adapter_on_two_ranks_has_the_old_one_as_its_reference(sft, tmp_path):
    pairs, keys = (
        write_rows(tmp_path / "pairs.jsonl", token_rows()),
        {"objective": "dpo", "lora__fresh": True},
    )
    alone = launch(tiny_job(sft.final, pairs, tmp_path / "alone", **keys))
    assert curve(alone)[0] == pytest.approx(0.693147, abs=1e-5)
    named = keys | {"objective": {"name": "dpo", "reference": str(sft.final)}}
    assert_same_curve(
        launch(tiny_job(sft.final, pairs, tmp_path / "sharded", **named), "fsdp", 2), alone, 1e-3
    )
    launch(tiny_job(sft.final, pairs, tmp_path / "reward", task="reward-model", lora__fresh=True))


def test_a_fresh_adapter_is_refused_on_another_tasks_head(tiny_llama, chats, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", token_rows())
    reward = launch(tiny_job(tiny_llama, pairs, tmp_path / "reward", task="reward-model"))
    text = refusal(*train(reward.final, chats, tmp_path / "run"), "lora.fresh=true")
    assert "holds the head of another task" in text
    assert not (tmp_path / "run").exists()


def test_a_qlora_adapter_says_that_its_base_was_quantized(sft, tiny_llama, chats, tmp_path):
    run = launch(tiny_job(tiny_llama, chats, tmp_path / "qlora", model__quantization="4bit"))
    assert "quantized to 4bit" in (run.final / "README.md").read_text()
    assert "quantized to" not in (sft.final / "README.md").read_text()
    assert "trained with model.quantization=4bit" in succeeds(*train(run.final, chats, tmp_path / "next"))


def test_model_base_takes_the_place_of_the_recorded_base(tiny_llama, chats, tmp_path):
    recorded = make_model(tmp_path / "recorded", seed=1)
    adapter = peft_adapter(recorded, tmp_path / "adapter")
    shutil.rmtree(recorded)
    assert "model.base" in refusal(*train(adapter, chats, tmp_path / "run"))
    run = launch(tiny_job(adapter, chats, tmp_path / "run", model__base=str(tiny_llama)), stop_at=1)
    plain = launch(tiny_job(tiny_llama, chats, tmp_path / "plain"), stop_at=1)
    assert curve(run) == pytest.approx(curve(plain), rel=1e-6)
    succeeds("export", run.path, "--merge")


@pytest.mark.parametrize("key", ["lora.fresh=true", "model.base=gpt2"])
def test_an_adapters_key_is_refused_for_a_full_model(tiny_llama, chats, tmp_path, key):
    assert "is for an adapter's folder" in refusal(*train(tiny_llama, chats, tmp_path / "run"), key)


def test_new_tokens_beside_an_adapter_on_the_embeddings_are_refused_with_advice_that_works(
    tiny_llama, chats, tmp_path
):
    job = tiny_job(tiny_llama, chats, tmp_path / "run", model__add_tokens=["<new>"], train__max_steps=1)
    error = failure(job.updated({"lora.targets": ["embed_tokens", "q_proj"]}))
    assert "Move embed_tokens from lora.targets to lora.modules_to_save" in error
    launch(job.updated({"lora.targets": ["q_proj"], "lora.modules_to_save": ["embed_tokens"]}))


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapters_bias_is_merged_only_where_the_layer_has_one(tiny_llama, chats, tmp_path):
    adapter = peft_adapter(tiny_llama, tmp_path / "adapter", lora_bias=True)
    for key in ("export.merge=true", "lora.fresh=true"):
        assert "cannot be merged" in refusal(*train(adapter, chats, tmp_path / "run"), key)
    succeeds(*train(adapter, chats, tmp_path / "run"))
    assert "cannot be merged" in refusal("export", tmp_path / "run", "--merge")
    biased = peft_adapter(
        make_model(tmp_path / "base", attention_bias=True), tmp_path / "biased", lora_bias=True
    )
    succeeds(*train(biased, chats, tmp_path / "merged"), "export.merge=true")


def test_an_adapter_whose_start_cannot_be_repeated_is_refused(tiny_llama, chats, tmp_path):
    adapter = peft_adapter(tiny_llama, tmp_path / "adapter", init_lora_weights="pissa_niter_4")
    assert "init_lora_weights=pissa_niter_4" in refusal(*train(adapter, chats, tmp_path / "run"))
