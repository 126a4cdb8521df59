"""A large embedding table, whose gradient's small values a plain fp32 sum would lose."""

import pytest

from support.combinations import slow
from support.oracles.reference import plain_training
from support.runs import curve, tiny_job, train_only
from support.tiny import make_model

STEPS = 2


@pytest.fixture(scope="module")
def job_for(tmp_path_factory, chats):
    model = make_model(tmp_path_factory.mktemp("model"), vocab_size=49152, initializer_range=0.02)
    keys = {"train__max_steps": STEPS, "train__schedule": "constant", "train__warmup_steps": 0}
    keys |= {"train__optimizer": "sgd", "train__learning_rate": 1.0, "train__max_grad_norm": 0.1}
    return lambda output: tiny_job(model, chats, output, lora=False, data__shuffle=False, **keys)


@pytest.fixture(scope="module")
def expected(job_for, tmp_path_factory):
    return plain_training(job_for(tmp_path_factory.mktemp("reference")), STEPS)


@pytest.mark.parametrize(
    ("backend", "offload"),
    [
        *((backend, "none") for backend in ("single", "zero2", "zero3", "fsdp")),
        slow("zero2", "optimizer"),
        slow("ddp", "none"),
        slow("zero1", "none"),
        slow("zero3", "all"),
    ],
)
def test_the_gradient_norm_is_that_of_a_float64_sum(job_for, expected, tmp_path, backend, offload):
    run = train_only(job_for(tmp_path / "run"), backend, 1 if backend == "single" else 2, offload=offload)
    losses, norms, _ = expected
    assert curve(run) == pytest.approx(losses, rel=1e-5)
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-5)
