"""The result does not depend on the plan."""

from functools import cache

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from support.combinations import grid, slow
from support.oracles.reference import plain_training
from support.runs import (
    assert_same_curve,
    assert_same_weights,
    curve,
    final_weights,
    launch,
    tiny_job,
    train_only,
)
from support.tiny import make_model

STEPS = 5
SGD = {"train__optimizer": "sgd", "train__max_grad_norm": 0, "train__learning_rate": 0.1}
ADAM = {"train__weight_decay": 0.1, "train__learning_rate": 1e-3}


@pytest.fixture(scope="module")
def job_for(tiny_llama, chats):
    def job(output, lora, optimizer, **keys):
        fixed = {"train__max_steps": STEPS, "train__schedule": "constant", "train__warmup_steps": 0}
        keys = fixed | {"sgd": SGD, "adamw": ADAM}[optimizer] | keys
        return tiny_job(tiny_llama, chats, output, lora=lora, data__shuffle=False, **keys)

    return job


@pytest.fixture(scope="module")
def untrained(job_for, tmp_path_factory):
    return launch(
        job_for(tmp_path_factory.mktemp("untrained") / "run", True, "sgd", train__learning_rate=0)
    ).final


@pytest.fixture(scope="module")
def expected(job_for, untrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    return cache(
        lambda lora, name: plain_training(job_for(folder, lora, name), STEPS, untrained if lora else None)
    )


LAYOUTS = [
    ("single", 1, "none", 32),
    ("single", 1, "none", 4096),
    ("ddp", 2, "none", 32),
    ("ddp", 2, "none", 4096),
    ("ddp", 3, "none", 32),
    ("ddp", 3, "none", 4096),
    ("zero1", 2, "none", 128),
    ("zero2", 2, "none", 128),
    ("zero3", 2, "none", 128),
    ("fsdp", 2, "none", 128),
    ("zero2", 2, "optimizer", 128),
    ("zero3", 3, "all", 128),
]


# Full training under SGD shows a wrong scale of any gradient, which Adam would hide.
@pytest.mark.parametrize(
    ("backend", "ranks", "offload", "budget", "lora", "optimizer"),
    [
        *((*layout, False, "sgd") for layout in LAYOUTS),
        *grid(LAYOUTS, [(True, "adamw"), (False, "adamw"), (True, "sgd")]),
    ],
)
def test_matches_plain_pytorch(job_for, expected, tmp_path, backend, ranks, offload, budget, lora, optimizer):
    job = job_for(tmp_path / "run", lora, optimizer, execution__micro_batch_tokens=budget)
    run = launch(job, backend, ranks, offload=offload)
    losses, norms, weights = expected(lora, optimizer)
    assert curve(run) == pytest.approx(losses, rel=1e-4)
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert_same_weights(final_weights(run), weights, 1e-5 if optimizer == "sgd" else 1e-4)
    model = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(run.final)
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()


@pytest.mark.parametrize(("architecture", "lora"), [("gpt2", False), slow("mixtral", True)])
def test_tied_heads_experts_shared_prefixes_and_checkpointing_under_sharding(
    chats, tmp_path, architecture, lora
):
    model = make_model(tmp_path / "model", architecture)
    keys = {
        "lora": lora,
        "data__system": "the cat of the house " * 8,
        "data__eval_size": 3,
        "train__max_steps": 3,
        **SGD,
    }
    plain = train_only(tiny_job(model, chats, tmp_path / "plain", execution__share_prefix=False, **keys))
    keys |= {"execution__share_prefix": True, "execution__gradient_checkpointing": True}
    for backend in ("zero3", "fsdp"):
        run = train_only(
            tiny_job(model, chats, tmp_path / backend, execution__micro_batch_tokens=200, **keys), backend, 2
        )
        assert_same_curve(run, plain)
        assert sum(curve(run, "computed_tokens")) < sum(curve(plain, "computed_tokens"))
        assert run.events("eval")[-1]["loss"] == pytest.approx(plain.events("eval")[-1]["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("quantization", "backends"),
    [("4bit", ["ddp", "zero1", "zero2", "zero3", "fsdp"]), slow("8bit", ["ddp", "zero2"])],
)
def test_qlora_gives_one_curve(job_for, expected, untrained, tmp_path, quantization, backends):
    keys = {"model__quantization": quantization}
    alone = launch(job_for(tmp_path / "single", True, "sgd", **keys))
    assert curve(alone) != pytest.approx(expected(True, "sgd")[0], rel=1e-4)
    # Merging an adapter that has learned nothing gives the weights as quantization left them.
    rounded = launch(
        job_for(tmp_path / "rounded", True, "sgd", train__learning_rate=0, export__merge=True, **keys)
    )
    losses, _, _ = plain_training(
        job_for(tmp_path, True, "sgd", model__name=str(rounded.final)), STEPS, untrained
    )
    # int8 rounds the activations too, so the last bit of a sum can move one by a whole level.
    tolerance = 1e-4 if quantization == "4bit" else 3e-2
    assert curve(alone) == pytest.approx(losses, rel=tolerance)
    for backend in backends:
        run = launch(job_for(tmp_path / backend, True, "sgd", **keys), backend, 2)
        assert_same_curve(run, alone, tolerance)


@pytest.mark.parametrize(
    ("backend", "precision", "lora"),
    grid(
        [(backend, "bf16") for backend in ("ddp", "zero1", "zero2", "zero3", "fsdp")]
        + [(backend, "fp16") for backend in ("ddp", "fsdp")],
        [(False,), (True,)],
    ),
)
def test_half_precision_stays_near_fp32_across_a_resume(
    job_for, expected, tmp_path, backend, precision, lora
):
    job = job_for(tmp_path / "run", lora, "adamw", execution__precision=precision)
    launch(job, backend, 2, stop_at=2)
    run = launch(job, backend, 2)
    losses, norms, _ = expected(lora, "adamw")
    assert curve(run) == pytest.approx(losses, rel=5e-3)
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=0.1)
    if precision == "fp16":
        assert min(curve(run, "loss_scale")) > 1


def test_an_fp16_overflow_is_done_again_at_a_smaller_scale(chats, tmp_path):
    model = make_model(tmp_path / "model", initializer_range=1.0)
    keys = {"lora": False, "train__max_steps": 2, "train__learning_rate": 1e-5}
    exact = train_only(tiny_job(model, chats, tmp_path / "fp32", **keys))
    run = train_only(tiny_job(model, chats, tmp_path / "fp16", execution__precision="fp16", **keys))
    assert curve(run, "loss_scale")[0] < 2**16
    assert curve(run) == pytest.approx(curve(exact), rel=0.02)
    assert not any("skipped" in event for event in run.events("step"))
