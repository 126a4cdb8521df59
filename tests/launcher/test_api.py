"""The Python functions, with rows and functions that exist only in the caller's process."""

import importlib
import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from shardrun import launcher
from shardrun.launcher import UserError
from shardrun.launcher.runs import training
from shardrun.trainer.run.folder import RunFolder
from support.commands import _supervise_forked, succeeds
from support.runs import curve, launch, tiny_job

KEYS = {
    "train.global_batch_size": 5,
    "train.learning_rate": 0.01,
    "execution.precision": "fp32",
    "train.max_steps": 2,
}
OWN_CODE = """
def shorter(predictions, references):
    return sum(len(p) < 1000 for p in predictions)
"""


@pytest.fixture(autouse=True)
def forked_ranks_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "supervise", _supervise_forked)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def rows(chats):
    return [json.loads(line) for line in chats.read_text().splitlines()]


def test_rows_and_a_hook_from_python_train_resume_score_and_export(
    tiny_llama, chats, rows, tmp_path, monkeypatch
):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/my_scores.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path / "code")
    hook = importlib.import_module("my_scores").shorter
    keys = KEYS | {"data.eval": pd.DataFrame(rows[:2]), "eval.hooks": [hook], "eval.max_new_tokens": 2}
    stopped = launcher.train(None, keys, model=str(tiny_llama), data=rows, stop_at_step=1)
    assert launcher.train(None, keys, model=str(tiny_llama), data=rows)["output"] == stopped["output"]
    run = RunFolder.open(stopped["output"])
    assert [event["step"] for event in run.events("start")] == [0, 1]
    assert curve(run) == curve(launch(tiny_job(tiny_llama, chats, tmp_path / "file", train__max_steps=2)))
    assert run.evaluations()[2]["shorter"] == 2

    scores = launcher.evaluate(run.path, data=datasets.Dataset.from_list(rows[:2]))
    assert scores["loss"] == pytest.approx(run.evaluations()[2]["loss"], rel=1e-5)
    merged = launcher.export(run.path, merge=True, out="merged")
    one = launcher.predict(merged, "the cat")
    assert one["prediction"] + "\n" in succeeds("predict", run.path, "the cat")
    assert launcher.predict(merged, [{"role": "user", "content": "the cat"}]) == one
    assert launcher.predict(run.path, pd.DataFrame({"prompt": ["the cat"] * 2})) == [one, one]


def test_a_sweep_keeps_its_rows_in_its_folder(tiny_llama, rows):
    job = {"model": str(tiny_llama), "output": "rates", "data": {"train": rows, "eval_size": 2}}
    found = launcher.sweep(job, KEYS | {"train.learning_rate": np.array([0, 0.01]), "train.max_steps": 1})
    assert found == launcher.status("rates")
    assert found["best"]["score"] == min(run["score"] for run in found["runs"])
    assert [run["overrides"]["train.learning_rate"] for run in found["runs"]] == [0, 0.01]
    assert len(list(Path("rates/data").iterdir())) == 1


def test_a_datasets_class_names_and_a_frames_gaps_and_index_survive(tiny_llama):
    texts = {"text": ["the cat", "a dog", "red bird"]}
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])
    )
    dataset = datasets.Dataset.from_dict(texts | {"label": [1, 0, 1]}, features).select([1, 2])
    frame = pd.DataFrame(texts | {"label": [np.nan, "no", "yes"]}).set_index("text")
    keys = {"task": "text-classification", "data.eval_size": 0}
    for data in (dataset, frame):
        found = launcher.data(None, keys, model=str(tiny_llama), data=data)
        assert (found["label_names"], found["train"]["examples"]) == (["no", "yes"], 2)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"eval.hooks": [lambda predictions, references: 0]}, "cannot import <lambda>"),
        ({"data.train": [{"text": "a"}, {"text": {1, 2}}]}, "Row 2 cannot be stored: it holds a set"),
        ({"data.train": datasets.DatasetDict()}, "one Dataset for each"),
        ({"data.train": datasets.Dataset.from_dict({"a": [1]}).with_transform(dict)}, r"\.map\(\)"),
        ({"data.train": pd.DataFrame([[1, 2]], columns=["a", "a"])}, "two columns named 'a'"),
    ],
)
def test_what_cannot_be_stored_is_refused(tiny_llama, chats, keys, cause):
    with pytest.raises(UserError, match=cause):
        launcher.train(None, keys, model=str(tiny_llama), data=chats)


def test_an_objective_may_be_a_function(tiny_llama, monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    keys = KEYS | {"objective.name": importlib.import_module("weighted_dpo").weighted_dpo, "output": "own"}
    assert launcher.train(examples / "own-objective.yaml", keys, model=str(tiny_llama))["state"] == "finished"
    assert RunFolder.open("own").read_job().objective.name == f"{examples}/weighted_dpo.py:weighted_dpo"
