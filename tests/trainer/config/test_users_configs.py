"""The user's own DeepSpeed and Accelerate configs."""

import json

import pytest

from shardrun.launcher.planning.user_configs import pins_from_deepspeed_config
from shardrun.trainer.config.deepspeed_file import completed_config
from shardrun.trainer.config.launch_environment import job_as_launched
from shardrun.trainer.util.errors import UserError
from support.combinations import slow
from support.runs import assert_same_curve, launch, tiny_job

SAMPLES = {
    "axolotl-zero1": ("zero1", "none"),
    "axolotl-zero3_bf16": ("zero3", "none"),
    "fastchat-deepspeed_config_s2": ("zero2", "optimizer"),
    "fastchat-deepspeed_config_s3": ("zero3", "all"),
    "llamafactory-ds_z2_config": ("zero2", "none"),
    "llamafactory-ds_z3_config": ("zero3", "none"),
    "llamafactory-ds_z3_offload_config": ("zero3", "all"),
}


@pytest.fixture(scope="module")
def alone(tiny_llama, chats, tmp_path_factory):
    return launch(tiny_job(tiny_llama, chats, tmp_path_factory.mktemp("alone") / "run", lora=False))


@pytest.mark.parametrize("name", [slow(name) if "llamafactory" in name else name for name in SAMPLES])
def test_other_projects_deepspeed_files_run_as_they_are(test_data, tiny_llama, chats, alone, tmp_path, name):
    file, (backend, offload) = test_data / f"configs/deepspeed/{name}.json", SAMPLES[name]
    keys = {
        "execution__deepspeed_config": str(file),
        "execution__precision": "bf16" if "bf16" in name else "fp32",
    }
    job = tiny_job(tiny_llama, chats, tmp_path / "run", lora=False, **keys)
    run = launch(job, backend, 2)
    assert run.read_plan().offload == offload
    assert_same_curve(run, alone, 0.1 if "bf16" in name else 1e-4)
    filled = completed_config(json.loads(file.read_text()), job, run.read_plan())
    assert '"auto"' not in json.dumps(filled)
    assert all(
        type(value) is int for key, value in filled["zero_optimization"].items() if key.endswith("_size")
    )


@pytest.mark.parametrize(
    ("config", "keys", "words"),
    [
        ({"gradient_clipping": 0.5}, {}, "gradient_clipping: 0.5.*train.max_grad_norm=1"),
        ({"train_batch_size": 64}, {}, "train_batch_size: 64.*train.global_batch_size=5"),
        ({"optimizer": {"type": "Lamb"}}, {}, "optimizer.type: Lamb.*train.optimizer=adamw"),
        (
            {"optimizer": {"type": "AdamW", "params": {"lr": 1}}},
            {},
            "optimizer.params.lr: 1.*train.learning_rate",
        ),
        ({"scheduler": {"type": "WarmupLR"}}, {}, "scheduler.type: WarmupLR.*train.schedule=cosine"),
        ({"bf16": {"enabled": True}}, {}, "bf16.enabled: true.*execution.precision=fp32"),
        ({}, {"execution__backend": "zero3"}, "zero_optimization.stage: 2.*execution.backend=zero3"),
        ({"zero_optimization": {"stage": 0}}, {}, "stage is 0.*execution.backend=ddp"),
    ],
)
def test_a_file_that_contradicts_the_job_is_refused_with_both_keys(tmp_path, config, keys, words):
    file = tmp_path / "deepspeed.json"
    file.write_text(json.dumps({"zero_optimization": {"stage": 2}} | config))
    with pytest.raises(UserError, match=words):
        pins_from_deepspeed_config(
            tiny_job("a/b", "c/d", tmp_path, execution__deepspeed_config=str(file), **keys)
        )


def test_a_launch_that_contradicts_the_job_is_refused_with_both_keys(tmp_path):
    job = tiny_job("a/b", "c/d", tmp_path, execution__backend="zero2")
    with pytest.raises(UserError, match=r"distributed_type: MULTI_GPU.*execution\.backend=zero2"):
        job_as_launched(job, {"LOCAL_WORLD_SIZE": "2"}, 2)
    with pytest.raises(UserError, match="fsdp_version: 2"):
        job_as_launched(job, {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, 2)
