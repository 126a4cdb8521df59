"""A key that would have no effect is refused in a new run, and let through in a stored one."""

import pytest

from shardrun.launcher.hardware import load_hardware
from shardrun.launcher.planning.dry_run import plan_only
from shardrun.launcher.runs.idle_keys import check_pins
from shardrun.launcher.runs.preflight import preflight
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError
from support.runs import tiny_job


@pytest.mark.parametrize(
    ("key", "value", "others"),
    [
        ("train.betas", [0.8, 0.9], {"train.optimizer": "sgd"}),
        ("train.decay_steps", 3, {}),
        ("train.decay_ratio", 0.5, {"train.schedule": "linear"}),
        ("train.min_learning_rate", 1e-6, {"train.schedule": "constant"}),
        ("model.revision", "v2", {}),
        ("model.template_args", {"a": 1}, {"task": "text-classification"}),
        ("lora.expert_rank", 2, {}),
        ("lora.bias", "all", {}),
        ("eval.greater_is_better", True, {}),
        ("eval.num_beams", 4, {"task": "text-classification"}),
        ("eval.hooks", [{"name": "bleu", "pattern": "x"}], {}),
    ],
)
def test_a_new_run_is_refused(key, value, others, tiny_llama, chats, tmp_path):
    with pytest.raises(UserError, match=f"{key}.*Remove"):
        preflight(tiny_job(tiny_llama, chats, tmp_path / "run", **others, **{key: value}), None)


def test_a_stored_run_keeps_such_a_key_but_cannot_add_one(tiny_llama, chats, tmp_path):
    job = tiny_job(tiny_llama, chats, tmp_path / "run", train__decay_steps=3)
    RunFolder.of(job).write_job(job)
    assert preflight(job, None).job.train.decay_steps == 3
    with pytest.raises(UserError, match=r"eval\.greater_is_better would have no effect"):
        preflight(job.updated({"eval.greater_is_better": True}), None)


def test_a_pin_that_the_plan_cannot_follow_is_refused(tiny_llama, chats, tmp_path):
    job = tiny_job(tiny_llama, chats, tmp_path / "run", execution__tf32=True)
    check_pins(job, plan_only(job, load_hardware("a100-80gb"), read_data=False))
    with pytest.raises(UserError, match=r"execution\.tf32 would have no effect. TF32 needs"):
        check_pins(job, plan_only(job, load_hardware("t4"), read_data=False))


def test_evaluations_without_rows_are_noted(tiny_llama, chats, tmp_path):
    """It is no refusal, so that `data.eval_size=0` alone turns a job's evaluations off."""
    notes = []
    preflight(tiny_job(tiny_llama, chats, tmp_path / "run", eval__every=5), None, notify=notes.append)
    assert any("eval.every is not used" in note for note in notes)
