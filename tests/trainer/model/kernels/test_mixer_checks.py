"""A hybrid's kernel packages, which need a GPU, as stand-ins that Transformers calls in their place."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest
import torch

from shardrun import launcher
from shardrun.trainer.planning import choices
from support import loading
from support.models.families import load_published
from support.oracles.examples import MIXED, compare, examples_of
from support.runs import tiny_job
from support.tiny import make_model

JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}


def install(patch, package, model_type, function, wrap):
    """Makes the package importable, and puts `wrap` of the plain function where Transformers binds its kernel."""
    module = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    patch.setitem(sys.modules, package, module_from_spec(ModuleSpec(package, None)))
    patch.setattr(module, function, wrap(getattr(module, function)))


def with_wrong_gradients(plain):
    def kernel(query, key, value, **options):
        return plain(query, 1.3 * key - 0.3 * key.detach(), value, **options)

    return kernel


def failing_backward(plain):
    def refuse(gradient):
        raise RuntimeError("This Triton gives wrong results on Hopper.")

    def kernel(query, *arguments, **options):
        if query.requires_grad and type(query) is torch.Tensor and not torch._C._len_torch_dispatch_stack():
            query.register_hook(refuse)
        return plain(query, *arguments, **options)

    return kernel


def calling_none(plain):
    def kernel(*arguments, **options):
        if not torch._C._len_torch_dispatch_stack():  # The planner's trace is on a CPU, where no kernel runs.
            raise TypeError("'NoneType' object is not callable")

    return kernel


@pytest.mark.parametrize(
    ("model_type", "package", "function", "wrap", "words"),
    [
        ("qwen3_5", "fla", "torch_chunk_gated_delta_rule", with_wrong_gradients, "gradients of"),
        ("qwen3_5", "fla", "torch_chunk_gated_delta_rule", failing_backward, "wrong results on Hopper"),
        ("falcon_h1", "mamba_ssm", "mamba2_split_conv1d_scan_combined", calling_none, "NoneType"),
    ],
)
def test_a_kernel_that_is_wrong_in_training_is_left_out(
    family, chats, tmp_path, model_type, package, function, wrap, words
):
    folder = family(model_type)
    with pytest.MonkeyPatch.context() as patch:
        install(patch, package, model_type, function, wrap)
        objective, plan = loading.loaded(tiny_job(folder, chats, tmp_path, lora=False))
        loading.mean_gradient(objective, examples_of(MIXED))
        found = {name: p.grad.clone() for name, p in objective.backend.model.named_parameters()}
    assert plan.fast_path and words in plan.failed_checks["state"]
    compare(objective, own := load_published(folder, model_type), examples_of(MIXED), 1e-4)
    for name, gradient in found.items():
        torch.testing.assert_close(gradient, own.get_parameter(name).grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type", ["qwen3_5", "nemotron_h", "falcon_h1", "lfm2"])
def test_a_right_kernel_passes_in_bf16(family, chats, tmp_path, monkeypatch, model_type):
    install(monkeypatch, "causal_conv1d", model_type, "causal_conv1d_fn", lambda plain: plain)
    job = tiny_job(family(model_type), chats, tmp_path, execution__precision="bf16")
    assert not loading.loaded(job)[1].failed_checks


def test_mamba_1_is_not_planned_on_a_packed_row(tmp_path):
    folder = make_model(tmp_path, "jamba", weights=False, **JAMBA)
    plan = launcher.plan(None, {}, model=str(folder), hardware="h100-80gb")
    assert not plan["state_kernels"] and "Mamba-1" in plan["reasons"]["state_kernels"]


def test_a_scan_that_lets_a_little_state_pass_is_found_in_bf16(chats, tmp_path, monkeypatch):
    def convolving_apart(plain):
        def kernel(states, *arguments, seq_idx=None, **options):
            lengths = [states.shape[-1]] if seq_idx is None else seq_idx[0].bincount().tolist()
            return torch.cat([plain(part, *arguments) for part in states.split(lengths, -1)], -1)

        return lambda *arguments, activation=None, **options: kernel(*arguments, activation, **options)

    install(monkeypatch, "causal_conv1d", "jamba", "causal_conv1d_fn", convolving_apart)
    monkeypatch.setattr(choices, "choose_state_kernels", lambda *_: choices.Choice(True, "As on a GPU."))
    folder = make_model(tmp_path / "model", "jamba", initializer_range=0.02, **JAMBA)
    plan = loading.loaded(tiny_job(folder, chats, tmp_path / "run", execution__precision="bf16"))[1]
    assert (plan.fast_path, plan.state_kernels) == (True, False)
    assert "on a packed row" in plan.failed_checks["state"]
