"""Models that are both hybrid and MoE give one curve on the backends that shard their weights."""

import pytest

from support.combinations import slow
from support.models.families import load_published
from support.oracles.reference import plain_training
from support.runs import assert_same_curve, curve, tiny_job, train_only

KEYS = {
    "train__max_steps": 2,
    "train__optimizer": "sgd",
    "train__learning_rate": 0.1,
    "train__schedule": "constant",
    "train__warmup_steps": 0,
    "data__shuffle": False,
}


@pytest.mark.parametrize(("model_type", "backend"), [("qwen3_5_moe", "fsdp"), slow("nemotron_h", "zero3")])
def test_a_full_fine_tune_gives_the_plain_curve(family, chats, tmp_path, model_type, backend):
    job = tiny_job(family(model_type), chats, tmp_path / "run", lora=False, **KEYS)
    losses, norms, _ = plain_training(job, 2, model=load_published(family(model_type), model_type))
    run = train_only(job, backend, 2)
    assert run.read_plan().fast_path
    assert (curve(run), curve(run, "grad_norm")) == (
        pytest.approx(losses, rel=1e-4),
        pytest.approx(norms, rel=1e-4),
    )


@pytest.mark.parametrize(("model_type", "backend"), [("nemotron_h", "fsdp"), slow("qwen3_5_moe", "zero3")])
def test_qlora_resumes_sharded_to_the_curve_and_the_load_of_one_process(
    family, chats, tmp_path, model_type, backend
):
    alone, moved = (
        tiny_job(family(model_type), chats, tmp_path / name, model__quantization="4bit", **KEYS)
        for name in ("alone", "moved")
    )
    train_only(moved, stop_at=1)
    run = train_only(
        moved.updated({"execution.micro_batch_tokens": 64, "execution.gradient_checkpointing": True}),
        backend,
        2,
    )
    assert_same_curve(run, expected := train_only(alone))
    assert curve(run, "expert_imbalance") == pytest.approx(curve(expected, "expert_imbalance"), rel=0.01)
