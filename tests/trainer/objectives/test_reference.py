"""The reference's pass: when it runs, what it caches, and that nothing else depends on the plan."""

import itertools
import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from shardrun.launcher.cluster.requeueing import progress
from shardrun.trainer.run.folder import RunFolder
from support import preferences
from support.combinations import slow
from support.commands import flip_bit, refusal, succeeds
from support.preferences import PLAIN_SGD, token_rows
from support.runs import assert_same_curve, curve, launch, tiny_job, train_only
from support.tiny import make_model, make_tokenizer, write_rows


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDRUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "reference"


@pytest.fixture
def job_for(tiny_llama, tmp_path):
    def job(name, rows=None, **keys):
        data = write_rows(tmp_path / "rows.jsonl", rows or token_rows())
        return tiny_job(tiny_llama, data, tmp_path / name, **PLAIN_SGD | {"objective": "dpo"} | keys)

    return job


def passes(run):
    return sum(event["name"] == "reference" for event in run.events("stage"))


def cached_values(cache):
    return sum(file.stat().st_size for file in cache.glob("*/*.bin")) // 12


def test_it_is_computed_once_for_a_model_and_its_numerics(job_for, cache):
    launch(job_for("first"), stop_at=1)
    first = launch(job_for("first"))
    assert (passes(first), cached_values(cache)) == (1, 22)
    other = job_for(
        "other", objective={"name": "dpo", "loss": "ipo"}, lora=False, data__eval_size=3, train__seed=1
    )
    assert passes(launch(other, stop_at=1)) == 0
    for name, keys in {
        "bf16": {"execution__precision": "bf16"},
        "4bit": {"model__quantization": "4bit"},
    }.items():
        run = launch(job_for(name, **keys), stop_at=1)
        assert (passes(run), curve(run)) == (1, [pytest.approx(math.log(2), abs=5e-3)])

    for file in cache.glob("*/*.bin"):
        flip_bit(file, bit=6)
    again = launch(job_for("again"))
    assert passes(again) == 1
    assert_same_curve(again, first)


def test_a_pass_that_is_stopped_keeps_its_work(job_for, cache):
    job = job_for("run", execution__micro_batch_tokens=8)
    run = train_only(job, "ddp", 2, before=preferences.ask_to_stop)
    done = cached_values(cache)
    assert (run.read_status()["state"], 0 < done < 22, progress(run)) == ("stopped", True, [0, 0, done])
    assert curve(train_only(job))[0] == pytest.approx(math.log(2), abs=1e-5)
    assert cached_values(cache) == 22


def test_a_kto_run_that_is_lengthened_or_evaluated_on_other_ranks_is_the_same(job_for, tmp_path, monkeypatch):
    keys = {"objective": "kto", "lora": False, "data__shuffle": True, "data__eval_size": 12, "eval__every": 4}
    rows = preferences.unpaired(token_rows(23))
    train_only(job_for("longer", rows, **keys, train__max_steps=2))
    longer = train_only(job_for("longer", rows, **keys), "ddp", 2)
    monkeypatch.setenv("SHARDRUN_CACHE", str(tmp_path / "other cache"))
    whole = train_only(job_for("whole", rows, **keys))
    assert (passes(longer), passes(whole)) == (2, 1)
    assert_same_curve(longer, whole)
    scores, expected = (run.evaluations()[4] for run in (longer, whole))
    assert scores == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert scores["reward_margin"] == pytest.approx(scores["chosen_reward"] - scores["rejected_reward"])
    assert max(curve(whole, "kl")) > 0


def test_a_list_has_the_mean_loss_of_its_pairs_and_eval_finds_the_reference_again(job_for, tiny_llama, cache):
    rows = [
        {
            "prompt": "the cat is",
            "responses": [" red", " a small dog", " blue", " in the house"],
            "scores": [3, 2, 2, 1],
        },
        {"prompt": "the river", "responses": [" is slow", " has water"], "scores": [0, 1]},
    ]
    job = job_for(
        "run", rows, lora=False, train__max_steps=1, eval__best="reward_accuracy", data__eval_size=1
    )
    run = launch(job.updated({"data.eval": job.data.train[0].path}))
    tokenizer, models = (
        make_tokenizer(),
        list(map(AutoModelForCausalLM.from_pretrained, (run.final, tiny_llama))),
    )

    def reward(prompt, reply):
        start, ids = (
            len(tokenizer.encode(prompt)),
            torch.tensor(tokenizer.encode(prompt + reply + tokenizer.eos_token)),
        )
        trained, reference = (
            model(ids[None]).logits[0, start - 1 : -1].log_softmax(1).gather(1, ids[start:, None]).sum()
            for model in models
        )
        return 0.1 * (trained - reference).item()

    def row_loss(row):
        replies = [
            (score, reward(row["prompt"], text))
            for score, text in zip(row["scores"], row["responses"], strict=True)
        ]
        margins = [a[1] - b[1] for a, b in itertools.permutations(replies, 2) if a[0] > b[0]]
        return sum(math.log1p(math.exp(-margin)) for margin in margins) / len(margins)

    scores = run.evaluations()
    assert (scores[0]["reward_accuracy"], scores[0]["loss"]) == (0.5, pytest.approx(math.log(2), abs=1e-5))
    assert scores[1]["loss"] == pytest.approx(sum(map(row_loss, rows)) / 2, rel=1e-4)
    shutil.rmtree(cache)
    text = succeeds("eval", run.path, "--json")
    assert json.loads(text[text.index("{") :]) == pytest.approx(scores[1], rel=1e-4)
    card, report = (file.read_text() for file in (run.final / "README.md", run.path / "report.html"))
    assert all(
        f"`{name}`" in card for name in ("dpo", "reward_accuracy", "reward_margin", "rejected_log_prob")
    )
    assert all(f"{kind}: chosen_log_prob" in report for kind in ("Training", "Evaluation"))


def test_a_second_model_must_share_the_vocabulary_and_stay_the_same(tiny_llama, chats, tmp_path):
    teacher, output = tmp_path / "teacher", tmp_path / "run"
    words = "train", "--model", tiny_llama, "--data", chats, f"output={output}", "objective=distill"
    words += f"objective.teacher={teacher}", "objective.teacher.quantization=4bit", "data.eval_size=2"
    assert f"objective.teacher: {teacher} is not a folder" in refusal(*words)
    make_model(teacher, tokenizer=make_tokenizer(bos=False), weights=False)
    assert "has another vocabulary" in refusal(*words)
    assert not output.exists()

    # Its head has rows that are no token's, and its attention is not the student's.
    make_model(teacher, "gpt2", vocab_size=512)
    succeeds(*words, "train.max_steps=2", "--stop-at-step", 1)
    (step,) = RunFolder(output).events("step")
    assert 0 < step["loss"] == step["divergence"] < step["cross_entropy"]
    make_model(teacher, "gpt2", vocab_size=512, seed=1)
    assert "The teacher's model.safetensors has changed" in refusal(*words, "train.max_steps=2")


def test_a_quantized_run_does_not_use_the_values_of_one_with_other_layers_quantized(job_for):
    train_only(job_for("first", model__quantization="4bit"), stop_at=1)
    run = train_only(
        job_for("second", model__quantization="4bit", lora__modules_to_save=["down_proj"]), stop_at=1
    )
    assert curve(run) == [pytest.approx(math.log(2), abs=1e-5)]


@pytest.mark.parametrize("other", [{"lora": True}, slow({"execution__micro_batch_tokens": 40})])
def test_in_bf16_the_curve_does_not_depend_on_what_the_cache_holds(job_for, cache, other):
    keys = {"execution__precision": "bf16", "lora": False}
    alone = train_only(job_for("alone", **keys), stop_at=2)
    shutil.rmtree(cache)
    train_only(job_for("other", **keys | other), stop_at=1)
    after = train_only(job_for("after", **keys), stop_at=2)
    assert (passes(after), curve(after)) == (1, curve(alone))
    assert passes(train_only(job_for("faster", train__learning_rate=0.5, **keys), stop_at=1)) == 0
