"""A short DPO run of SmolLM2 in bf16 moves its weights far less than bf16's spacing. Every way out keeps the effect.

The effect is the gain in log p(chosen) - log p(rejected) over the base model. Run with `-s` to see the figures.
"""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardrun import launcher
from shardrun.trainer.checkpoint.folder import checkpoint_path, read_state
from shardrun.trainer.checkpoint.tensors import SavedTensors
from shardrun.trainer.config.job_file import load_job
from support.runs import launch

pytestmark = [pytest.mark.hub, pytest.mark.slow]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = Path(__file__).parents[3] / "examples/data/lighthouse-pairs.jsonl"
KEYS = {"objective": "dpo", "train.max_steps": 24, "train.global_batch_size": 4, "data.eval_size": 0}


def trained(folder, **keys):
    keys |= KEYS | {"output": str(folder), "execution.precision": "bf16"}
    return launch(load_job(None, keys, model=MODEL, data=str(PAIRS)))


def load(name=MODEL):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def margin(model):
    tokenizer, total = AutoTokenizer.from_pretrained(MODEL), 0
    rows = [json.loads(line) for line in PAIRS.read_text().splitlines()]
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        for side, sign in (("chosen", 1), ("rejected", -1)):
            reply = tokenizer.encode(row[side] + tokenizer.eos_token, add_special_tokens=False)
            logits = model(torch.tensor([prompt + reply]), logits_to_keep=len(reply) + 1).logits[0, :-1]
            total += sign * logits.log_softmax(-1)[range(len(reply)), reply].sum().item()
    return total / len(rows)


def assert_kept(what, gain, exact):
    print(f"{what}: {gain:.3f} of {exact:.3f}, {gain / exact:.0%}")
    assert exact > 0.5
    assert 0.9 <= gain / exact <= 1.2


@pytest.fixture(scope="module")
def base_margin():
    return margin(load())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("dpo") / "run")


@pytest.fixture(scope="module")
def gain(run, base_margin):
    return margin(PeftModel.from_pretrained(load(), run.final).merge_and_unload()) - base_margin


def test_the_training_pass_sees_it(run, gain):
    assert_kept("bf16 pass", launcher.evaluate(run.path, data=PAIRS)["reward_margin"] / 0.1, gain)


def test_the_card_warns_of_pefts_own_pass(run):
    card = (run.final / "README.md").read_text()
    assert "In bf16, PEFT's forward pass rounds much of it away" in card
    assert "from_pretrained(name, dtype='float32')" in card


def test_a_merged_export_keeps_it(run, gain, base_margin):
    folder = launcher.export(run.path, merge=True)
    config = json.loads((folder / "config.json").read_text())
    assert (config["dtype"], config["rope_theta"]) == ("bfloat16", 100000)
    assert_kept("merged", margin(load(folder)) - base_margin, gain)


def test_an_8_bit_gguf_keeps_it(tools, run, gain, monkeypatch):
    """Quantizing shifts the margin by itself, so the base is quantized too."""
    monkeypatch.syspath_prepend(tools.converter.parent / "gguf-py")
    gguf = pytest.importorskip("gguf")
    (file,) = launcher.export(run.path, gguf="Q8_0", check=False).glob("*.gguf")
    model, stored = load(), {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names, exported = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:  # llama.cpp interleaves the halves of each head.
            values = values.view(-1, model.config.head_dim // 2, 2, values.shape[1]).transpose(1, 2)
        exported[parameter] = values.reshape(parameter.shape)
        quantized = gguf.quantize(parameter.data.numpy(), tensor.tensor_type)
        parameter.data = torch.tensor(gguf.dequantize(quantized, tensor.tensor_type))
    before = margin(model)
    for parameter, values in exported.items():
        parameter.data = values
    assert_kept("Q8_0", margin(model) - before, gain)


def test_the_export_of_a_full_fine_tune_keeps_it(tmp_path, base_margin):
    run, model = trained(tmp_path / "run", lora=False), load()
    checkpoint = checkpoint_path(run, 24)
    for name, values in SavedTensors(checkpoint, read_state(checkpoint)).weights().items():
        model.get_parameter(name).data = values.whole()
    assert_kept("full fine-tune", margin(load(run.final)) - base_margin, margin(model) - base_margin)
