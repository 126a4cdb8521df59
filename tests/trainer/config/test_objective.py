"""The job's `objective`, and what it does to the rest of the job."""

from types import SimpleNamespace

import jsonschema
import pytest

from shardrun.trainer.config import second_model
from shardrun.trainer.config.identity import changed_keys
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.config.job_schema import job_schema
from shardrun.trainer.util.errors import UserError


def job(*overrides):
    return load_job(None, overrides, model="a/b", data="c/d")


def test_options_follow_a_bare_name_and_are_stored_with_their_defaults():
    found = job(
        "objective=DPO", "objective.beta=0.3", "objective.reference=e/f", "objective.reference.revision=v1"
    )
    assert found.to_dict()["objective"] == {
        "name": "dpo", "beta": 0.3, "loss": "sigmoid", "label_smoothing": 0, "sft_weight": 0,
        "reference": {"name": "e/f", "revision": "v1"},
    }  # fmt: skip
    assert load_job(found.to_dict()) == found
    assert job().to_dict()["objective"] == "sft"
    for each in (found, job(), job("objective=mine:loss", "objective.power=2")):
        jsonschema.validate(each.to_dict(), job_schema())


def test_a_default_that_is_spelled_out_keeps_the_folder_and_any_other_value_changes_it():
    plain = job("objective=dpo")
    assert job("objective={name: dpo, beta: 0.1}").output == plain.output != job().output
    assert (other := job("objective=dpo", "objective.beta=0.2")).output != plain.output
    assert changed_keys(plain, other) == ["objective.beta (was 0.1, now 0.2)"]
    assert changed_keys(plain, job("objective=kto")) == ['objective (was "dpo", now "kto")']


def test_each_objective_has_its_own_learning_rate():
    rates = [job(*words).learning_rate for words in (["objective=dpo"], ["objective=dpo", "lora=false"], [])]
    assert rates == [1e-5, 1e-6, 2e-4]
    assert (job("task=reward-model").objective.name, job("task=reward-model").learning_rate) == (
        "bradley-terry",
        1e-4,
    )


def test_paths_in_a_job_file_are_relative_to_it(tmp_path):
    (tmp_path / "big").mkdir()
    (file := tmp_path / "job.yaml").write_text("objective: {name: 'loss.py:mine', reference: big}")
    found = load_job(file, model="a/b", data="c/d").objective
    assert (found.name, found.reference.name) == (f"{tmp_path}/loss.py:mine", str(tmp_path / "big"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective=dop", "no objective 'dop'. Use dpo"),
        ("objective=ppo objective.beta=1", "no objective 'ppo'. shardrun has sft, "),
        ("objective=grpo", "no objective 'grpo'. shardrun has sft, "),
        ("objective=ipo", "Use objective=dpo objective.loss=ipo"),
        ("objective=distil", "Use distill"),
        ("objective.beta=0.2", "objective.name is missing"),
        ("objective=dpo objective.gamma=1", "objective.gamma is not an option of dpo. Its options are beta,"),
        ("objective=simpo objective.betta=1", "objective.betta is not an option"),
        ("objective=dpo objective.beta=0", "objective.beta should be greater than 0"),
        ("objective=dpo objective.loss=ipo objective.label_smoothing=0.1", "for the sigmoid loss"),
        ("objective=distill", "Set objective.teacher"),
        ("objective=dpo task=seq2seq", "is for causal-lm, not seq2seq"),
        ("objective=dpo task=reward-model", "is for causal-lm, not reward-model"),
        ("objective=dpo data.train_on=all", "cannot be `all`"),
        ("objective=kto train.global_batch_size=1", "2 or more"),
        ("objective=orpo train.length_curriculum.start=8 train.length_curriculum.steps=2", "would cut"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(UserError, match=message):
        job(*overrides.split())


def test_a_teacher_from_the_hub_keeps_the_commit_that_its_run_began_with(monkeypatch):
    def find_model(model):
        return SimpleNamespace(job_revision=model.revision or head)

    monkeypatch.setattr(second_model, "find_model", find_model)
    asked, head = job("objective=distill", "objective.teacher=e/f"), "old"
    begun, head = second_model.with_second_model_pinned(asked, None), "new"
    assert begun.objective.teacher.revision == "old"
    assert changed_keys(begun, second_model.with_second_model_pinned(asked, begun)) == []
