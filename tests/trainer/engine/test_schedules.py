"""Learning-rate schedules against Transformers', and `eval.patience` against its early stopping."""

from types import SimpleNamespace

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerControl, get_scheduler

from shardrun.trainer.backends.optimizers import learning_rate_at
from shardrun.trainer.config.job_file import dotted_keys
from shardrun.trainer.config.other_names import OUR_KEYS
from shardrun.trainer.run.files import read_json
from support.runs import curve, launch, tiny_job
from support.tiny import write_chats


@pytest.mark.parametrize(
    ("keys", "name", "options"),
    [
        ({"train__schedule": "wsd"}, "warmup_stable_decay", {"num_decay_steps": 5}),
        (
            {"train__schedule": "wsd", "train__decay_steps": 20, "train__min_learning_rate": 0.002},
            "warmup_stable_decay",
            {"num_decay_steps": 20, "min_lr_ratio": 0.2},
        ),
        ({"train__min_learning_rate": 0.002}, "cosine_with_min_lr", {"min_lr": 0.002}),
        ({"train__schedule": "linear", "train__min_learning_rate": 0.002}, "polynomial", {"lr_end": 0.002}),
    ],
)
def test_after_the_warm_up_the_rates_are_those_of_transformers(keys, name, options):
    optimizer, wanted = torch.optim.SGD([torch.zeros(1)], lr=0.01), []
    schedule = get_scheduler(name, optimizer, 4, 50, options)
    for _ in range(50):
        wanted += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    job = tiny_job("a/b", "c/d", "run", train__warmup_steps=4, **keys)
    assert [learning_rate_at(job, step, 50) for step in range(5, 51)] == pytest.approx(wanted[4:])


def test_patience_ends_a_run_where_transformers_would_on_any_layout(tiny_llama, tmp_path):
    rows = write_chats(tmp_path / "chats.jsonl", rows=8)
    keys = {"lora": False, "data__eval_size": 3, "train__max_steps": 30, "eval__every": 2}
    full = launch(tiny_job(tiny_llama, rows, tmp_path / "full", **keys))
    callback, control, seen = EarlyStoppingCallback(3), TrainerControl(), {}
    arguments = SimpleNamespace(metric_for_best_model="loss", greater_is_better=False)
    for step, scores in full.evaluations().items():
        state = SimpleNamespace(best_metric=min(seen.values(), default=None))
        callback.on_evaluate(arguments, state, control, {"eval_loss": scores["loss"]})
        seen[step] = scores["loss"]
        if control.should_training_stop:
            break
    assert step < 30

    job = tiny_job(tiny_llama, rows, tmp_path / "run", eval__patience=3, **keys)
    launch(job, stop_at=step - 2)
    run = launch(job, "fsdp", 2)
    assert (run.read_status()["state"], run.read_status()["step"]) == ("finished", step)
    assert curve(run) == pytest.approx(curve(full)[:step], rel=1e-4)
    assert read_json(run.final / "metrics.json")["step"] == min(seen, key=seen.get)
    assert len(curve(launch(job))) == step


@pytest.mark.parametrize("keep", [1, 20])
def test_patience_that_is_added_on_a_resume_counts_the_earlier_evaluations(tiny_llama, tmp_path, keep):
    rows = write_chats(tmp_path / "chats.jsonl", rows=8)
    keys = {"lora": False, "data__eval_size": 3, "train__max_steps": 30, "eval__every": 2}
    job = tiny_job(tiny_llama, rows, tmp_path / "run", checkpoint__every=2, checkpoint__keep=keep, **keys)
    losses = {step: scores["loss"] for step, scores in launch(job, stop_at=21).evaluations().items()}
    best = min(losses, key=losses.get)
    assert best <= 16

    run = launch(job.updated({"eval.patience": 2}))
    assert (run.read_status()["state"], run.read_status()["step"]) == ("finished", 21)
    assert read_json(run.final / "metrics.json")["step"] == (best if keep > 1 else 21)
    assert f"The best loss was at step {best}," in run.rank_log(0).read_text()


def test_other_tools_keys_are_mapped_to_keys_that_exist():
    assert set(OUR_KEYS.values()) <= dict(dotted_keys()).keys()


def test_the_step_that_becomes_final_is_announced_once(tiny_llama, chats, tmp_path):
    """The highest loss counts as the best, so that is not the last step's."""
    keys = {"eval__best": "loss", "eval__greater_is_better": True, "eval__every": 1, "data__eval": str(chats)}
    run = launch(tiny_job(tiny_llama, chats, tmp_path / "run", train__max_steps=3, **keys))
    assert run.rank_log(0).read_text().count("becomes final/") == 1
