"""Every export is the model that was trained, or it does not get its name."""

import json
import os
import stat

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from shardrun.trainer.export import merging
from shardrun.trainer.export.check import ExportError
from shardrun.trainer.export.exporter import Export
from support.commands import contents, refusal, succeeds
from support.exports import adapter_job, merge
from support.runs import launch, tiny_job
from support.tiny import make_model

TOKENS = torch.arange(20, 32)[None]


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("architecture", "targets"),
    [
        ("llama", ["lm_head"]),
        ("llama", ["embed_tokens", "q_proj"]),
        ("gpt2", ["lm_head", "wte"]),
        ("t5", ["lm_head"]),
        ("mixtral", ["q_proj"]),
    ],
)
def test_a_merge_equals_its_adapter_with_tied_embeddings_too(tmp_path, architecture, targets):
    base = make_model(tmp_path / "base", architecture, tie_word_embeddings=True)
    task, kind = ("seq2seq", "Seq2SeqLM") if architecture == "t5" else ("causal-lm", "CausalLM")
    job = adapter_job(base, tmp_path, task=task, lora__targets=targets)
    load = getattr(transformers, f"AutoModelFor{kind}").from_pretrained
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if architecture == "t5" else {})
    expected = PeftModel.from_pretrained(load(base), job.model.name)(**inputs).logits
    assert (expected - load(base)(**inputs).logits).abs().max() > 0.1
    assert (load(merge(job, tmp_path / "merged"))(**inputs).logits - expected).abs().max() < 1e-4


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_logits_tell_a_wrong_merge_from_rounding(tmp_path, monkeypatch, precision):
    job = adapter_job(
        make_model(tmp_path / "base", tie_word_embeddings=True), tmp_path, lora__targets=["lm_head"]
    )
    weights = load_file(merge(job, tmp_path / "right", precision) / "model.safetensors")
    assert {values.element_size() for values in weights.values()} == {4 if precision == "fp32" else 2}
    monkeypatch.setattr(merging, "_untie_adapted", lambda model: None)
    with pytest.raises(ExportError, match="its logits differ"):
        merge(job, tmp_path / "wrong", precision)


@pytest.fixture(scope="module")
def run(chats, tmp_path_factory):
    """A run on a base model whose generation settings Transformers loads, but refuses to save."""
    folder = tmp_path_factory.mktemp("export")
    base = make_model(folder / "base")
    (base / "generation_config.json").write_text(json.dumps({"do_sample": False, "temperature": 0.6}))
    return launch(tiny_job(base, chats, folder / "run", train__max_steps=2))


def test_the_base_models_generation_settings_are_exported_as_they_are(run, tmp_path):
    succeeds("export", run.path, "--merge", "--out", tmp_path / "merged")
    for folder in (run.final, tmp_path / "merged"):
        settings = transformers.GenerationConfig.from_pretrained(folder)
        assert (settings.do_sample, settings.temperature, len(settings.eos_token_id)) == (False, 0.6, 2)


def test_every_file_has_the_umasks_mode(run, tmp_path):
    before = os.umask(0o027)
    try:
        succeeds("export", run.path, "--merge", "--out", tmp_path / "ex")
    finally:
        os.umask(before)
    for files, umask in ((tmp_path.glob("ex/*"), 0o027), (run.path.glob("**/*.safetensors"), before)):
        assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o666 & ~umask}


@pytest.mark.parametrize("flags", [[], ["--merge"]])
@pytest.mark.parametrize(
    ("spoil", "finding"),
    [
        (lambda tensors, name: tensors.pop(name), "q_proj"),
        (lambda tensors, name: tensors[name].view(-1)[3].add_(1e-6), "the checksum of"),
        (lambda tensors, name: tensors.update({name: tensors[name][1:]}), "q_proj"),
    ],
)
def test_an_export_with_a_wrong_tensor_does_not_get_its_name(
    run, tmp_path, monkeypatch, flags, spoil, finding
):
    write = Export.write

    def write_wrongly(export, *arguments):
        write(export, *arguments)
        (file,) = export.folder.glob("*.safetensors")
        tensors = load_file(file)
        spoil(tensors, next(name for name in tensors if "q_proj" in name))
        save_file(tensors, file, {"format": "pt"})

    monkeypatch.setattr(Export, "write", write_wrongly)
    text = refusal("export", run.path, "--out", tmp_path / "ex", *flags)
    assert "failed its check" in text
    assert finding in text
    assert not list(tmp_path.iterdir())


def test_a_skipped_comparison_is_said(tiny_llama, tmp_path, capsys):
    job = adapter_job(tiny_llama, tmp_path)
    compared = contents(merge(job, tmp_path / "compared"))
    assert "not compared" not in capsys.readouterr().err
    skipped = contents(merge(job.updated({"execution.host_memory_limit": "1MB"}), tmp_path / "skipped"))
    assert "its logits are not compared: running it takes" in capsys.readouterr().err
    assert skipped["model.safetensors"] == compared["model.safetensors"]


@pytest.mark.parametrize(
    ("settings", "overrides", "cause"),
    [
        ({"num_return_sequences": 3}, [], "num_return_sequences"),
        ({}, ["model.config.output_attentions=true", "lora=false"], "output_attentions"),
    ],
)
def test_what_would_fail_the_export_is_refused_before_training(chats, tmp_path, settings, overrides, cause):
    base = make_model(tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps(settings))
    text = refusal("train", "--model", base, "--data", chats, f"output={tmp_path / 'run'}", *overrides)
    assert "could not be exported" in text
    assert cause in text
    assert not (tmp_path / "run").exists()
