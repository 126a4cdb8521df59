"""ZeRO with offload as a GPU runs it: a config that asks for DeepSpeed's CPU Adam gives CPU ranks the real one."""

import json
from functools import partial

import pytest

from shardrun.ds_configs import preset
from shardrun.launcher.planning.user_configs import pins_from_deepspeed_config
from shardrun.trainer.util.errors import UserError
from support.combinations import slow
from support.oracles.reference import plain_training
from support.ranks.optimizer_probes import note_optimizers, note_rotary_types, without_a_compiler
from support.runs import assert_same_weights, curve, final_weights, launch, tiny_job

STEPS = 4
KEYS = {
    "sgd": {"train__learning_rate": 0.1},
    "adamw": {"train__learning_rate": 1e-3, "train__weight_decay": 0.1},
}


@pytest.fixture
def job_for(tiny_llama, chats, tmp_path):
    def job(config, optimizer="adamw", **keys):
        file = tmp_path / "deepspeed.json"
        file.write_text(json.dumps(config | {"zero_force_ds_cpu_optimizer": True}))
        keys |= {"train__max_steps": STEPS, "train__schedule": "constant", "train__warmup_steps": 0}
        keys |= {"train__optimizer": optimizer, "execution__deepspeed_config": str(file), **KEYS[optimizer]}
        return tiny_job(tiny_llama, chats, tmp_path / "run", lora=False, data__shuffle=False, **keys)

    return job


@pytest.mark.parametrize(
    ("backend", "offload", "optimizer", "before", "used"),
    [
        ("zero2", "optimizer", "sgd", note_optimizers, "SGD"),
        # DeepSpeed's CPU Adam takes a minute to compile.
        slow("zero2", "optimizer", "adamw", note_optimizers, "DeepSpeedCPUAdam"),
        slow("zero3", "all", "adamw", note_optimizers, "DeepSpeedCPUAdam"),
        slow("zero1", "optimizer", "adamw", without_a_compiler, "AdamW"),
    ],
)
def test_an_offloaded_optimizer_equals_plain_pytorch_across_a_resume(
    job_for, tmp_path, backend, offload, optimizer, before, used
):
    job = job_for(preset(backend, offload), optimizer)
    for stop_at in (2, None):
        run = launch(job, backend, 2, stop_at=stop_at, before=partial(before, tmp_path))
    assert [file.name for file in tmp_path.glob("stepped-*")] == [f"stepped-{used}"]
    losses, norms, weights = plain_training(job, STEPS)
    assert curve(run) == pytest.approx(losses, rel=1e-4)
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert_same_weights(final_weights(run), weights)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["zero2", "zero3"])
def test_bf16_leaves_the_rotary_frequencies_in_fp32(job_for, tmp_path, backend):
    job = job_for(preset(backend, "optimizer"), execution__precision="bf16")
    run = launch(job, backend, 2, before=partial(note_rotary_types, tmp_path))
    assert [file.name for file in tmp_path.glob("rotary-*")] == ["rotary-torch.float32"]
    assert curve(run) == pytest.approx(plain_training(job, STEPS)[0], rel=5e-3)


@pytest.mark.parametrize(
    ("zero", "rest", "words"),
    [
        ({"offload_optimizer": {"device": "cpu", "ratio": 0.5}}, {}, "ratio: 0.5.*second optimizer"),
        ({"zenflow": {}}, {}, "zenflow.*replaces the optimizer"),
        ({}, {"data_types": {"buffer_dtype": "bf16"}}, "buffer_dtype: bf16.*rotary"),
    ],
)
def test_a_file_that_would_change_the_result_is_refused(job_for, zero, rest, words):
    with pytest.raises(UserError, match=words):
        pins_from_deepspeed_config(job_for({"zero_optimization": {"stage": 3} | zero} | rest))
