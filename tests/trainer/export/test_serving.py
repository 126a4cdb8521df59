"""Adapters that servers take, the command in the card, and exports under Transformers 4."""

import json
import os
import shlex
import subprocess
import sys
from functools import partial
from itertools import pairwise

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shardrun.trainer.export.exporter import Export
from shardrun.trainer.export.serving import merge_notice, tool_parser, vllm_command
from shardrun.trainer.model.adapters.new_tokens import tokens_to_train
from shardrun.trainer.model.loading.host import load_on_host
from shardrun.trainer.resolving.spec import model_spec
from support.commands import succeeds
from support.models.tool_templates import SPECIAL_TOKENS, TEMPLATES
from support.runs import final_weights, launch, tiny_job
from support.tiny import make_model, make_tokenizer


def test_chatml_on_a_model_that_knows_it_gives_lora_matrices_alone_and_a_command(tiny_llama, chats, tmp_path):
    keys = {"model__chat_template": "chatml", "lora__r": 12, "train__max_steps": 1, "name": "a b;c"}
    job = tiny_job(tiny_llama, chats, tmp_path / "run", **keys)
    assert merge_notice(job, model_spec(job)) is None
    run = launch(job)
    assert {name.split(".")[-2] for name in final_weights(run)} == {"lora_A", "lora_B"}
    command = (run.final / "README.md").read_text().split("```sh\n")[1].split("```")[0]
    words = shlex.split(command.replace("\\\n", ""))
    assert words[:3] == ["vllm", "serve", tiny_llama.name]
    given = dict(pairwise(words))
    assert (given["--max-lora-rank"], given["--tool-call-parser"]) == ("16", "hermes")
    assert given["--lora-modules"] == "a-b-c=" + given["--tokenizer"]

    stored = model_spec(job.updated({"model.legacy": True}))
    assert stored.tokenizer.hf.convert_ids_to_tokens(tokens_to_train(stored)) == [
        "<|im_start|>",
        "<|im_end|>",
    ]


def test_the_command_has_what_vllm_needs_for_experts_4_bits_and_config_overrides(tiny_llama, chats, tmp_path):
    overrides = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}
    job = tiny_job(tiny_llama, chats, tmp_path, name="n", model__config=overrides, model__quantization="4bit")
    adapter = {"r": 8, "target_parameters": ["mlp.experts.down_proj"]}
    install, command = vllm_command(job, model_spec(job), "a/b", "final", adapter).split("\n", 1)
    words = shlex.split(command.replace("\\\n", ""))
    given = dict(pairwise(words))
    assert install.startswith("pip install vllm-bnb-plugin") and given["--quantization"] == "bitsandbytes"
    assert json.loads(given["--lora-modules"]) == {"name": "n", "path": "final", "is_3d_lora_weight": True}
    assert "--enable-mixed-moe-lora-format" in words and json.loads(given["--hf-overrides"]) == overrides


@pytest.mark.parametrize("tuned_for_chat", [False, True])
def test_a_base_models_untrained_template_tokens_are_found_in_its_weights(chats, tmp_path, tuned_for_chat):
    base, tokenizer = make_model(tmp_path / "base"), make_tokenizer()
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    weights = load_file(base / "model.safetensors")
    weights["lm_head.weight"][end] = weights["lm_head.weight"][tokenizer.pad_token_id] * 1.001
    save_file(weights, base / "model.safetensors")
    if tuned_for_chat:
        (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    spec = model_spec(tiny_job(base, chats, tmp_path / "run", model__chat_template="chatml"))
    assert tokens_to_train(spec) == (() if tuned_for_chat else (end,))


def test_the_plan_says_when_serving_will_need_a_merge(tiny_llama, chats):
    plan = ["plan", "--model", tiny_llama, "--data", chats, "--hardware", "t4", "model.add_tokens=[<new>]"]
    said = succeeds(*plan, "lora.modules_to_save=[norm]")
    assert "untrained tokens (<new>) and the whole of norm, so vLLM and llama.cpp will need it merged" in said
    assert "merged" not in succeeds(*plan, "export.merge=true")


@pytest.mark.parametrize(
    ("family", "parser"),
    [("qwen", "hermes"), ("qwen-coder", "qwen3_xml"), ("llama3", "llama3_json"), ("mistral", "mistral")],
)
def test_the_tool_parser_follows_from_the_template(chats, tmp_path, family, parser):
    tokenizer = make_tokenizer(TEMPLATES[family], special_tokens=SPECIAL_TOKENS)
    base = make_model(tmp_path, tokenizer=tokenizer, weights=False)
    assert tool_parser(model_spec(tiny_job(base, chats, tmp_path / "run"))) == parser


IN_VERSION_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57.")
found = {}
for folder, auto_class in json.loads(sys.argv[1]).items():
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(sys.argv[2], return_tensors="pt")
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if "Seq2Seq" in auto_class else {}
    found[folder] = inputs["input_ids"], getattr(transformers, auto_class).from_pretrained(folder)(**inputs).logits
torch.save(found, sys.argv[3])
"""


def as_published(folder, *without, **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({key: config[key] for key in config.keys() - {*without}} | keys)
    )
    return folder


@pytest.mark.slow
def test_transformers_4_reads_an_export_as_it_was_trained(chats, tmp_path):
    if not (older := os.environ.get("SHARDRUN_TEST_TRANSFORMERS_4")):
        pytest.skip(
            "set SHARDRUN_TEST_TRANSFORMERS_4 to a folder that holds Transformers 4.57, as .ci/run does"
        )
    scaling = {"rope_type": "linear", "factor": 4.0}
    listing = make_tokenizer()
    listing.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    llama = make_model(tmp_path / "llama", tokenizer=listing)
    gemma = make_model(tmp_path / "gemma", "gemma3_text", layer_types=["sliding_attention", "full_attention"])
    t5 = make_model(tmp_path / "t5", "t5")
    weights = load_file(t5 / "model.safetensors")  # As FLAN-T5, with a head of its own.
    save_file(weights | {"lm_head.weight": weights["shared.weight"].flip(0)}, t5 / "model.safetensors")
    bases = {
        as_published(llama, "rope_parameters", rope_theta=50.0, rope_scaling=scaling): "causal-lm",
        as_published(gemma, "rope_parameters", rope_theta=50.0, rope_local_base_freq=7.0): "causal-lm",
        as_published(t5, "scale_decoder_outputs", tie_word_embeddings=False): "seq2seq",
    }
    text, wanted, classes = "the red cat <new> and the blue bird of the river", {}, {}
    for base, task in bases.items():
        job = tiny_job(base, chats, tmp_path / "run", task=task, lora=False)
        job = job.updated({"model.add_tokens": ["<new>"]} if base == llama else {})
        spec, folder = model_spec(job), tmp_path / f"{base.name}-export"
        folder.mkdir()
        model, ids = load_on_host(spec).model.eval(), torch.tensor([spec.tokenizer.hf.encode(text)])
        Export(spec, job, folder, 0, {}).write(model, partial(model.save_pretrained, folder))
        inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if task == "seq2seq" else {})
        wanted[str(folder)], classes[str(folder)] = (ids, model(**inputs).logits), spec.auto_class
        again = getattr(transformers, spec.auto_class).from_pretrained(folder)
        torch.testing.assert_close(again(**inputs).logits, wanted[str(folder)][1])
    command = [sys.executable, "-c", IN_VERSION_4, json.dumps(classes), text, tmp_path / "found.pt"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": older}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    torch.testing.assert_close(torch.load(tmp_path / "found.pt"), wanted, atol=1e-4, rtol=1e-4)
