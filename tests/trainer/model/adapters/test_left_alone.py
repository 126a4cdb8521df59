"""Default LoRA leaves alone the linear layers that are no plain matmul, and those that text never reaches."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM
from transformers.models.falcon.modeling_falcon import FalconLinear

from shardrun.trainer.model.projections import has_own_matmul
from shardrun.trainer.model.skeleton import build_skeleton
from shardrun.trainer.resolving.spec import model_spec
from support.commands import refusal, succeeds
from support.runs import launch, tiny_job
from support.tiny import make_model, make_tokenizer, write_rows


class Normalized(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, nn.functional.normalize(self.weight))


def adapted(run):
    return list(load_file(run.final / "adapter_model.safetensors"))


def test_a_subclass_is_judged_by_what_it_computes():
    with torch.device("meta"):
        layers = [kind(300, 500) for kind in (nn.Linear, FalconLinear, Normalized)]
    assert list(map(has_own_matmul, layers)) == [False, False, True]
    assert layers[1].weight.shape == (500, 300)


def test_a_layer_with_grouped_outputs_is_left_alone(chats, tmp_path):
    sizes = {
        "q_lora_rank": 16,
        "o_lora_rank": 16,
        "o_groups": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
    }
    sizes |= {"moe_intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 32, "index_head_dim": 32}
    base = make_model(tmp_path / "base", "deepseek_v4", index_n_heads=2, **sizes)
    run = launch(tiny_job(base, chats, tmp_path / "run", train__max_steps=1, train__global_batch_size=2))
    assert "None on o_a_proj, which is no plain matmul" in run.read_plan().reasons["lora"]
    assert [any(f".{part}." in name for name in adapted(run)) for part in ("o_a_proj", "o_b_proj")] == [
        False,
        True,
    ]
    assert "no plain matmul" in refusal("plan", "--model", base, "--data", chats, "lora.targets=[o_a_proj]")


@pytest.fixture
def t5gemma2(tmp_path):
    tokenizer, folder = make_tokenizer(), tmp_path / "base"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": len(tokenizer) + 3}
    text |= {f"{kind}_token_id": tokenizer.eos_token_id for kind in ("bos", "eos", "pad")}
    images = {f"{kind}_token_index": len(tokenizer) + at for at, kind in enumerate(("image", "boi", "eoi"))}
    vision = sizes | {"image_size": 28, "patch_size": 14}
    encoder = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4, **images}
    config = AutoConfig.for_model("t5gemma2", encoder=encoder, decoder=text, image_token_index=len(tokenizer))
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"source": f"the cat {n}", "target": "a dog"} for n in range(6)]
    )
    return tiny_job(folder, rows, tmp_path / "run", task="seq2seq", train__max_steps=1)


def test_a_tower_under_an_encoder_is_left_alone(t5gemma2):
    run = launch(t5gemma2)
    assert "None on vision_tower, which text never reaches" in run.read_plan().reasons["lora"]
    parts = ("vision_tower", "encoder.text_model", "decoder")
    assert [any(part in name for name in adapted(run)) for part in parts] == [False, True, True]
    succeeds("export", run.path, "--merge")
    assert (
        json.loads((run.path / "exports/step-000001-merged/config.json").read_text())["model_type"]
        == "t5gemma2"
    )


def test_a_run_that_has_adapters_on_a_tower_keeps_them(t5gemma2):
    def trained(spec):
        return {name for name, each in build_skeleton(spec).named_parameters() if each.requires_grad}

    layer = "base_model.model.model.encoder.vision_tower.encoder.layers.0.mlp.fc1"
    spec = model_spec(t5gemma2)
    stored = trained(spec) | {f"{layer}.lora_{side}.default.weight" for side in "AB"}
    assert trained(replace(spec, adapted_layers=lambda: {layer.removeprefix("base_model.model.")})) == stored
