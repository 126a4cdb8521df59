"""Checkpoints that are stored quantized, or with their experts one by one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from shardrun.trainer.model.loading.host import load_on_host
from shardrun.trainer.resolving.spec import model_spec
from shardrun.trainer.util.errors import UserError
from support import loading
from support.commands import succeeds
from support.models.families import load_published
from support.models.stored_formats import store_in_fp8, store_in_mxfp4
from support.oracles.examples import MIXED, compare, examples_of
from support.runs import assert_same_curve, launch, tiny_job
from support.tiny import make_model


@pytest.mark.parametrize(("model_type", "store"), [("qwen3_moe", store_in_fp8), ("gpt_oss", store_in_mxfp4)])
def test_it_trains_and_exports_as_its_dequantized_model(family, chats, tmp_path, model_type, store):
    stored, plain = (shutil.copytree(family(model_type), tmp_path / name) for name in ("stored", "plain"))
    values = store(stored)
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    job = tiny_job(stored, chats, tmp_path / "run", lora=False, train__max_steps=1, train__learning_rate=0)
    waiting = [
        module
        for module in load_on_host(model_spec(job), lazily=True).model.modules()
        if hasattr(module, "deferred")
    ]
    assert all(
        module.get_parameter(name).untyped_storage().nbytes() == 2
        for module in waiting
        for name in module.deferred
    )
    assert len(waiting) >= 2

    objective, plan = loading.loaded(job)
    assert any("dequantized layer by layer" in warning for warning in plan.warnings)
    compare(objective, load_published(plain, model_type), examples_of(MIXED))
    final = launch(job).final
    torch.testing.assert_close(load_file(final / "model.safetensors"), values)
    assert "quantization_config" not in json.loads((final / "config.json").read_text())


def stored_by_bitsandbytes(tmp_path, **options):
    plain = make_model(tmp_path / "plain", hidden_size=64, intermediate_size=128, head_dim=16)
    config = BitsAndBytesConfig(llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"], **options)
    model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=config, device_map="cpu")
    stored = shutil.copytree(plain, tmp_path / "stored")
    model.save_pretrained(stored)
    return stored, model


def test_bitsandbytes_4_bits_train_as_they_are_sharded_too_and_merge_to_those_values(chats, tmp_path):
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    stored, theirs = stored_by_bitsandbytes(tmp_path, **options)
    objective, plan = loading.loaded(tiny_job(stored, chats, tmp_path / "run"))
    assert "as they are" in plan.reasons["weights"] and not plan.warnings
    for name, parameter in theirs.named_parameters():
        ours = objective.backend.model.get_base_model().get_submodule(name.removesuffix(".weight")).weight
        assert torch.equal(
            ours.data.flatten().view(torch.uint8), parameter.data.flatten().view(torch.uint8)
        ), name

    keys = {"train__max_steps": 2, "train__optimizer": "sgd"}
    alone, sharded = (
        launch(tiny_job(stored, chats, tmp_path / backend, **keys), backend, ranks)
        for backend, ranks in (("single", 1), ("fsdp", 2))
    )
    assert_same_curve(sharded, alone)
    succeeds("export", alone.path, "--merge", "--out", tmp_path / "merged")
    trained, _ = loading.loaded(tiny_job(alone.final, chats, tmp_path / "again"))
    ids = torch.arange(30)[None]
    with trained.forward.generating(trained.backend.model):
        expected = trained.backend.model(ids).logits
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_bitsandbytes_8_bits_keep_their_codes(chats, tmp_path):
    stored, theirs = stored_by_bitsandbytes(tmp_path, load_in_8bit=True)
    model = loading.loaded(tiny_job(stored, chats, tmp_path / "run"))[0].backend.model.get_base_model()
    for name, parameter in theirs.named_parameters():
        assert torch.equal(model.get_submodule(name.removesuffix(".weight")).weight.data, parameter.data), (
            name
        )


def test_another_format_is_refused_by_its_name(tiny_llama, chats, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "awq"}
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="already quantized with awq"):
        model_spec(tiny_job(folder, chats, tmp_path / "run"))


def test_the_fp32_tensors_of_a_bf16_checkpoint_are_not_rounded(family, chats, tmp_path):
    folder = shutil.copytree(family("qwen3_5"), tmp_path / "model")
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    (name,) = [name for name in tensors if name.endswith("A_log")]
    tensors[name] = torch.rand(tensors[name].shape)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = load_on_host(model_spec(tiny_job(folder, chats, tmp_path / "run", lora=False))).model
    assert torch.equal(model.get_parameter(name), tensors[name])
