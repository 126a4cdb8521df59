"""An objective that the user writes."""

from pathlib import Path

import pytest

from support import preferences
from support.commands import refusal, succeeds
from support.preferences import PLAIN_SGD, token_rows
from support.runs import assert_same_curve, curve, tiny_job, train_only
from support.tiny import write_rows

EXAMPLE = Path(__file__).parents[3] / "examples" / "weighted_dpo.py"


def test_the_manuals_example_with_weights_of_one_is_dpo_on_any_plan(tiny_llama, tmp_path):
    assert (
        EXAMPLE.read_text().partition('"""\n\n')[2]
        in (EXAMPLE.parents[1] / "docs/preferences.md").read_text()
    )
    data = write_rows(tmp_path / "rows.jsonl", [row | {"weight": 1} for row in token_rows()])
    runs = [
        train_only(
            tiny_job(
                tiny_llama, data, tmp_path / plan[0], objective={"name": name, "beta": 0.2}, **PLAIN_SGD
            ),
            *plan,
        )
        for name, plan in ((f"{EXAMPLE}:weighted_dpo", ("fsdp", 2)), ("dpo", ("single",)))
    ]
    assert_same_curve(*runs)
    assert curve(runs[0], "margin") == pytest.approx(curve(runs[1], "reward_margin"), abs=1e-5)


def test_it_sees_every_row_as_written_and_can_average_over_labels(tiny_llama, tmp_path):
    (tmp_path / "own.py").write_text(
        "def loss(log_probs, row, scale):\n    return -scale * log_probs[0].sum() if row['Keep Me'] else 0"
    )
    rows = [row | {"Keep Me": True} for row in preferences.supervised(token_rows())]
    data, objective = write_rows(tmp_path / "rows.jsonl", rows), f"{tmp_path}/own.py:loss"
    keys = PLAIN_SGD | {"objective": objective, "objective__scale": 1, "objective__mean_over": "labels"}
    own = train_only(tiny_job(tiny_llama, data, tmp_path / "own", **keys))
    assert_same_curve(own, train_only(tiny_job(tiny_llama, data, tmp_path / "sft", **PLAIN_SGD)))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def other(log_probs): ...", "cannot be loaded (there is no 'loss')"),
        ("def loss(log_probs:", "cannot be loaded (SyntaxError"),
        ("def loss(log_probs, row):\n    return row['score']", "failed in line 2 on the row {'messages'"),
        ("def loss(log_probs, beta): ...", "missing 1 required positional argument: 'beta'"),
        ("def loss(log_probs): return log_probs[0]", "should give one number as its loss, not of shape"),
        ("def loss(log_probs): return log_probs[0].sum().item()", "a loss without a gradient"),
        ("def loss(log_probs): return log_probs[0].sum(), {'step': 1}", "a metric named 'step'"),
    ],
)
def test_a_faulty_function_is_refused_before_the_run_starts(tiny_llama, chats, tmp_path, code, message):
    (tmp_path / "own.py").write_text(code)
    words = "train", "--model", tiny_llama, "--data", chats, f"output={tmp_path}/run"
    assert message in refusal(*words, f"objective={tmp_path}/own.py:loss")
    assert not (tmp_path / "run").exists()


def test_a_resume_allows_new_comments_and_no_new_code(tiny_llama, chats, tmp_path):
    file, code = tmp_path / "own.py", "def loss(log_probs):\n    return -log_probs[0].mean()"
    words = (
        "train",
        "--model",
        tiny_llama,
        "--data",
        chats,
        f"output={tmp_path}/run",
        f"objective={file}:loss",
    )
    words += ("train.max_steps=3", "--stop-at-step")
    file.write_text(code)
    succeeds(*words, 1)
    file.write_text(code.replace("mean", "sum"))
    assert f"The code of {file.name}:loss has changed" in refusal(*words, 2)
    file.write_text(f"# The mean.\n{code}")
    succeeds(*words, 2)
