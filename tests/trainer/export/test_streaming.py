"""A model of several files is exported a file at a time, and is the model that an export in one piece gives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from shardrun.trainer.export import layer_stream, merging
from shardrun.trainer.export.check import ExportError
from shardrun.trainer.planning.memory import saving
from support.combinations import slow
from support.commands import succeeds
from support.exports import adapter_job, merge
from support.models.stored_formats import store_in_fp8
from support.runs import launch, tiny_job
from support.tiny import make_model


def a_file_for_each_layer(monkeypatch):
    monkeypatch.setattr(saving, "EXPORT_FILE_BYTES", 1)


def assert_same_model(streamed, whole):
    index, tensors = json.loads((streamed / "model.safetensors.index.json").read_text()), {}
    files = sorted(streamed.glob("*.safetensors"))
    for file in files:
        tensors |= (own := load_file(file))
        assert {name for name, place in index["weight_map"].items() if place == file.name} == own.keys()
    assert len(files) >= 3
    assert index["metadata"]["total_size"] == sum(values.nbytes for values in tensors.values())
    torch.testing.assert_close(tensors, load_file(whole / "model.safetensors"), rtol=0, atol=0)
    assert (streamed / "config.json").read_text() == (whole / "config.json").read_text()


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("kind", "precision", "keys"),
    [
        ("llama", "bf16", {"lora__targets": ["lm_head", "q_proj"]}),
        ("t5", "fp32", {"task": "seq2seq"}),
        ("mixtral", "bf16", {"model__quantization": "4bit"}),
        slow("qwen3_5_moe", "fp32", {}),
        slow("nemotron_h", "bf16", {}),
        ("qwen3_moe in fp8", "bf16", {}),
    ],
)
def test_a_streamed_merge_equals_a_whole_one(family, tmp_path, monkeypatch, capsys, kind, precision, keys):
    if kind in ("llama", "t5"):
        base = make_model(tmp_path / "base", kind, tie_word_embeddings=True)
    else:
        base = shutil.copytree(family(kind.split()[0]), tmp_path / "base")
    if "fp8" in kind:
        store_in_fp8(base)
    job = adapter_job(base, tmp_path, **keys)
    whole = merge(job, tmp_path / "whole", precision)
    a_file_for_each_layer(monkeypatch)
    assert_same_model(merge(job, tmp_path / "streamed", precision), whole)
    assert "not compared" not in capsys.readouterr().err


def test_a_streamed_merge_that_is_wrong_is_refused(tiny_llama, tmp_path, monkeypatch):
    def drop_adapters(base, stream, rounding):
        merge_on_loading(base, stream, rounding)
        stream.after_loading[next(iter(stream.after_loading))].clear()

    merge_on_loading = merging._merge_on_loading
    monkeypatch.setattr(merging, "_merge_on_loading", drop_adapters)
    a_file_for_each_layer(monkeypatch)
    with pytest.raises(ExportError, match="its logits differ"):
        merge(adapter_job(tiny_llama, tmp_path), tmp_path / "merged")


@pytest.mark.parametrize("lora", [False, True])
def test_a_sharded_checkpoint_streams_with_one_layer_in_memory(
    family, chats, tmp_path, monkeypatch, capsys, lora
):
    job = tiny_job(family("qwen3_moe"), chats, tmp_path / "run", lora=lora, train__max_steps=1)
    run, held, load = launch(job, "fsdp", 2), [], layer_stream.LayerStream._load

    def counting(stream, *arguments):
        load(stream, *arguments)
        layers = stream.after_loading
        held.append(sum(not any(p.is_meta for p in layer.parameters()) for layer in layers))

    monkeypatch.setattr(layer_stream.LayerStream, "_load", counting)
    a_file_for_each_layer(monkeypatch)
    assert "not compared" not in succeeds("export", run.path, "--out", tmp_path / "ex")
    # Both layers, for the two models' logits and, in a full model, for the writing and the checksums.
    assert held == [1] * (4 if lora else 8)
    if not lora:
        assert_same_model(tmp_path / "ex", run.final)
        found, wanted = (AutoModelForCausalLM.from_pretrained(path) for path in (tmp_path / "ex", run.final))
        torch.testing.assert_close(found.state_dict(), wanted.state_dict())
