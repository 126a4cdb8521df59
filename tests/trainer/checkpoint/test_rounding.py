"""A 16-bit export keeps an update that is smaller than the spacing of its weights, and its check sees a lost one."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardrun import launcher
from shardrun.trainer.checkpoint import rounding
from shardrun.trainer.checkpoint.folder import checkpoint_path, read_state
from shardrun.trainer.checkpoint.rounding import stochastic
from shardrun.trainer.checkpoint.tensors import SavedTensors
from shardrun.trainer.export import merging
from shardrun.trainer.export.check import ExportError
from support.combinations import slow
from support.commands import contents, refusal, succeeds
from support.exports import adapter_job, merge
from support.runs import launch, tiny_job
from support.tiny import make_model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("bf16"), hidden_size=128, intermediate_size=512)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture
def small_adapter(base, tmp_path):
    """Its update is a few percent of the spacing of bf16."""
    job = adapter_job(base, tmp_path)
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: w * (5e-5 if "lora_B" in name else 1) for name, w in load_file(file).items()}, file)
    return job


def weights(folder):
    return load_file(folder / "model.safetensors")


def kept(found, exact, base):
    found, exact, base = (
        torch.cat([each[n].flatten().double() for n in base]) for each in (found, exact, base)
    )
    return float((found - base) @ (exact - base) / (exact - base).square().sum())


def nearest(exact):
    return {name: values.bfloat16() for name, values in exact.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_right_on_average_and_leaves_exact_values_alone(dtype):
    spacing = torch.finfo(dtype).eps
    found = stochastic(torch.full((100_001,), -1 - spacing / 10), dtype, 0).double()
    assert set(found.tolist()) == {-1, -1 - spacing}
    assert (-1 - found.mean()) / spacing == pytest.approx(0.1, abs=0.005)
    exact = torch.cat([torch.randn(1000), torch.tensor([0, torch.inf, -torch.inf, 1e-7])]).to(dtype)
    assert torch.equal(stochastic(exact.float(), dtype, 0), exact)
    values = torch.randn(1000)
    assert torch.equal(stochastic(values[333:], dtype, 0, 333), stochastic(values, dtype, 0)[333:])


@pytest.mark.parametrize("precision", ["bf16", slow("fp16")])
def test_a_merge_keeps_a_small_update_and_is_the_same_each_time(base, small_adapter, tmp_path, precision):
    exact = weights(merge(small_adapter, tmp_path / "exact"))
    found = weights(merge(small_adapter, tmp_path / "first", precision))
    assert kept(nearest(exact), exact, weights(base)) < 0.5
    assert kept(found, exact, weights(base)) == pytest.approx(1, abs=0.05)
    assert contents(merge(small_adapter, tmp_path / "second", precision)) == contents(tmp_path / "first")
    other = weights(merge(small_adapter.updated({"train.seed": 1}), tmp_path / "other", precision))
    assert any(not torch.equal(other[name], found[name]) for name in found)


def test_the_check_refuses_weights_that_have_lost_the_update(small_adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(rounding, "stochastic", lambda exact, dtype, *_: exact.to(dtype))
    with pytest.raises(ExportError, match=r"its weights have \d+% of the change from the base"):
        merge(small_adapter, tmp_path / "merged", "bf16")


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_check_refuses_a_merge_that_leaves_a_small_adapter_out(
    small_adapter, tmp_path, monkeypatch, precision
):
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *_, **__: None)
    monkeypatch.setattr(merging, "_merge_layer", lambda *_: None)
    with pytest.raises(ExportError, match=r"its logits have -?0% of the change from the base"):
        merge(small_adapter, tmp_path / "merged", precision)


def test_a_full_fine_tune_keeps_its_update_in_any_dtype(base, chats, tmp_path):
    keys = {
        "lora": False,
        "train__max_steps": 3,
        "train__learning_rate": 1e-5,
        "execution__precision": "bf16",
    }
    run = launch(tiny_job(base, chats, tmp_path / "run", **keys))
    checkpoint = checkpoint_path(run, 3)
    exact = {
        name: each.whole()
        for name, each in SavedTensors(checkpoint, read_state(checkpoint)).weights().items()
    }
    assert kept(nearest(exact), exact, weights(base)) < 0.5
    assert kept(weights(run.final), exact, weights(base)) == pytest.approx(1, abs=0.05)
    succeeds("export", run.path, "--out", tmp_path / "again")
    torch.testing.assert_close(weights(tmp_path / "again"), weights(run.final), rtol=0, atol=0)
    for dtype, name in (("fp16", "float16"), ("fp32", "float32")):
        succeeds("export", run.path, "--dtype", dtype)
        folder = run.path / f"exports/step-000003-{dtype}"
        assert json.loads((folder / "config.json").read_text())["dtype"] == name
        assert kept(weights(folder), exact, weights(base)) == pytest.approx(1, abs=0.02)
    torch.testing.assert_close(weights(folder), exact, rtol=0, atol=0)
    assert "Use bf16, fp16, fp32" in refusal("export", run.path, "--dtype", "int8")


@pytest.mark.parametrize("plan", [("single", 1), ("fsdp", 2), slow(("zero2", 2))])
def test_the_final_scores_of_a_full_fine_tune_are_those_of_its_export(base, chats, tmp_path, plan):
    keys = {"train__max_steps": 3, "train__learning_rate": 1e-5, "execution__precision": "bf16"}
    run = launch(tiny_job(base, chats, tmp_path / "run", lora=False, data__eval=str(chats), **keys), *plan)
    before, logged = (run.evaluations()[step]["loss"] for step in (0, 3))
    final = json.loads((run.path / "eval_results.json").read_text())["loss"]
    assert before - final > 2 * (before - logged)
    assert before - final == pytest.approx(before - launcher.evaluate(run.path)["loss"], rel=0.05)


def test_an_fp32_run_is_narrowed_on_request_also_from_final_alone(base, chats, tmp_path):
    run = launch(tiny_job(base, chats, tmp_path / "run", train__max_steps=2, train__learning_rate=1e-5))
    assert "Add --merge" in refusal("export", run.path, "--dtype", "bf16")
    succeeds("export", run.path, "--merge", "--out", tmp_path / "exact")
    succeeds("export", run.path, "--merge", "--dtype", "bf16", "--out", tmp_path / "narrow")
    run.checkpoints.rename(tmp_path / "gone")
    succeeds("export", run.path, "--merge", "--dtype", "bf16", "--out", tmp_path / "from-final")
    exact, narrow = weights(tmp_path / "exact"), weights(tmp_path / "narrow")
    assert {values.dtype for values in narrow.values()} == {torch.bfloat16}
    assert kept(narrow, exact, weights(base)) == pytest.approx(1, abs=0.1)
    torch.testing.assert_close(weights(tmp_path / "from-final"), narrow, rtol=0, atol=0)


def test_an_update_too_small_for_16_bits_is_warned_of(base, small_adapter, tmp_path, capsys):
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: w * (1e-3 if "lora_B" in name else 1) for name, w in load_file(file).items()}, file)
    merge(small_adapter, tmp_path / "merged", "bf16")
    assert "--dtype fp32" in capsys.readouterr().err


def test_only_the_card_of_a_small_adapter_warns_of_pefts_bf16_pass(base, chats, tmp_path):
    for rate, warns in ((1e-6, True), (1e-2, False)):
        run = launch(
            tiny_job(base, chats, tmp_path / f"{rate}", train__max_steps=2, train__learning_rate=rate)
        )
        assert ("rounds much of it away" in (run.final / "README.md").read_text()) == warns
