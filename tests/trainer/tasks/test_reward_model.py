"""A reward model, from training to the scores that plain Transformers gives its export."""

import json

import pytest
import torch
from typer.testing import CliRunner

from shardrun.launcher.cli import app
from support.commands import refusal
from support.preparing import assistant, user
from support.runs import final_weights, launch, tiny_job
from support.tiny import WORDS, make_model, make_tokenizer, write_rows

ROWS = [
    {"prompt": f"name the {word}", "chosen": f"a good {word}", "rejected": f"{word} dog"}
    for word in WORDS[:24]
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    model = make_model(folder / "model", tokenizer=make_tokenizer(pad=None))
    keys = {"task": "reward-model", "data__eval_size": 6, "train__epochs": 3, "eval__best": "reward_margin"}
    return launch(tiny_job(model, write_rows(folder / "rows.jsonl", ROWS), folder / "run", **keys))


@pytest.fixture(scope="module")
def score(run):
    """The score of a chat or a text, from the export as its card loads it."""
    code, names = (run.final / "README.md").read_text().split("```")[1].removeprefix("python"), {}
    exec(code.replace("path/to/this/folder", str(run.final)), names)
    tokenizer, model = names["tokenizer"], names["model"]

    def of(prompt, reply=None):
        if reply is None:
            return model(torch.tensor([tokenizer.encode(prompt + tokenizer.eos_token)])).logits.item()
        chat = tokenizer.apply_chat_template(
            [user(prompt), assistant(reply)], return_tensors="pt", return_dict=True
        )
        return model(**chat).logits.item()

    return of


def test_it_learns_and_records_each_held_out_pair(run, score):
    scores = json.loads((run.path / "eval_results.json").read_text())
    lines = [json.loads(line) for line in (run.path / "eval_predictions.jsonl").read_text().splitlines()]
    held_out = [row for row in ROWS for line in lines if line["reference"] == row["chosen"]]
    expected = torch.tensor(
        [[score(row["prompt"], row[side]) for side in ("chosen", "rejected")] for row in held_out]
    )
    assert scores["loss"] < run.evaluations()[0]["loss"] / 10
    assert torch.allclose(torch.tensor([line["prediction"] for line in lines]), expected, atol=1e-4)
    assert (scores["reward_accuracy"], scores["examples"], run.read_plan().share_prefix) == (1, 6, True)
    assert [scores[name] for name in ("reward_margin", "reward_mean", "reward_std")] == pytest.approx(
        [-expected.diff().mean().item(), expected.mean().item(), expected.std(correction=0).item()], abs=1e-4
    )


def test_predict_scores_a_reply_a_text_and_the_replies_of_each_row(run, score, tmp_path):
    def predicted(*words):
        return json.loads(CliRunner().invoke(app, ["predict", *map(str, (run.path, *words))]).stdout)

    assert predicted("name a cat", "--pair", "good") == pytest.approx(score("name a cat", "good"), abs=1e-4)
    assert predicted("a good cat") == pytest.approx(score("a good cat"), abs=1e-4)
    row = {"prompt": "name a cat", "responses": ["dog", "good", "dog"], "scores": [0, 1, 0]}
    found = predicted("--file", write_rows(tmp_path / "lists.jsonl", [row]))
    assert found["prediction"] == pytest.approx(
        [score("name a cat", text) for text in row["responses"]], abs=1e-4
    )
    row = {"messages": [user("name a cat"), assistant("dog")], "label": False}
    assert predicted("--file", write_rows(tmp_path / "chats.jsonl", [row])) == {
        "prediction": pytest.approx(found["prediction"][0], abs=1e-4)
    }


def test_an_encoder_is_refused(tmp_path):
    words = "train", "--data", write_rows(tmp_path / "rows.jsonl", ROWS), "task=reward-model", "--model"
    assert "must be a decoder" in refusal(*words, make_model(tmp_path / "bert", "bert", weights=False))


def test_a_supervised_adapter_with_new_tokens_is_continued_under_the_head(tmp_path):
    model = make_model(tmp_path / "model", tokenizer=make_tokenizer(None))
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    first = launch(tiny_job(model, data, tmp_path / "sft", train__max_steps=2))
    keys = {"task": "reward-model", "train__max_steps": 1, "train__learning_rate": 0}
    before, after = map(
        final_weights, (first, launch(tiny_job(first.final, data, tmp_path / "reward", **keys)))
    )
    assert [name.split(".")[2] for name in sorted(before.keys() ^ after.keys())] == ["lm_head", "score"]
    assert all(torch.equal(before[name], after[name]) for name in before.keys() & after.keys())
