"""A multimodal checkpoint's export is the published model, with only its language model changed."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardrun.trainer.model.loading.host import load_on_host
from shardrun.trainer.resolving.spec import model_spec
from shardrun.trainer.util.errors import UserError
from support.commands import succeeds
from support.models.families import load_published
from support.runs import launch, tiny_job
from support.tiny import CHAT_TEMPLATE

IDS = torch.arange(3, 40)[None]


@pytest.fixture
def published(family, tmp_path):
    """Qwen3.5, with a head for multi-token prediction that Transformers does not load."""
    folder = shutil.copytree(family("qwen3_5_moe"), tmp_path / "model")
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    save_file(
        tensors | {"mtp.fc.weight": torch.rand(4, 4).bfloat16()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return folder


def assert_as_published(export, published):
    before, after = (load_file(folder / "model.safetensors") for folder in (published, export))
    assert before.keys() == after.keys()
    changed = [name for name in before if not torch.equal(before[name].float(), after[name].float())]
    assert any(".experts." in name for name in changed)
    assert not [name for name in changed if "visual" in name or "mtp" in name]
    was, now = (json.loads((folder / "config.json").read_text()) for folder in (published, export))
    assert was["architectures"] == now["architectures"]
    assert (export / "preprocessor_config.json").read_text() == (
        published / "preprocessor_config.json"
    ).read_text()


def test_a_full_fine_tune_keeps_the_towers_and_the_names(published, chats, tmp_path):
    run = launch(tiny_job(published, chats, tmp_path / "run", lora=False, train__max_steps=1))
    assert_as_published(run.final, published)


def test_the_adapter_loads_on_the_published_class_and_equals_its_merge(published, chats, tmp_path):
    run = launch(tiny_job(published, chats, tmp_path / "run", train__max_steps=2))
    succeeds("export", run.path, "--merge", "--out", tmp_path / "merged")
    assert_as_published(tmp_path / "merged", published)
    adapted = PeftModel.from_pretrained(load_published(published, "qwen3_5_moe"), run.final)
    merged = load_published(tmp_path / "merged", "qwen3_5_moe")
    torch.testing.assert_close(adapted(input_ids=IDS).logits, merged(IDS).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_of_the_text_only_class_is_continued_on_that_class_and_on_no_other(
    family, chats, tmp_path
):
    config = LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj"], init_lora_weights=False)
    theirs = get_peft_model(
        AutoModelForCausalLM.from_pretrained(family("qwen3_5"), dtype=torch.float32), config
    )
    theirs.save_pretrained(tmp_path / "adapter")
    job = tiny_job(tmp_path / "adapter", chats, tmp_path / "run")
    torch.testing.assert_close(load_on_host(model_spec(job)).model.float()(IDS).logits, theirs(IDS).logits)

    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file(
        {name.replace(".layers.", ".blocks."): values.clone() for name, values in load_file(file).items()},
        file,
    )
    with pytest.raises(UserError, match="has no place for"):
        load_on_host(model_spec(job))


def test_a_template_that_only_the_processor_has_is_used(published, chats, tmp_path):
    (published / "chat_template.jinja").unlink()
    (published / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert (
        model_spec(tiny_job(published, chats, tmp_path / "run")).tokenizer.hf.chat_template == CHAT_TEMPLATE
    )
