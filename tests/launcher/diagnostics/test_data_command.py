"""`shardrun data`, and how faulty data ends a command."""

import io
import json
import subprocess
import sys

import pytest
from rich.console import Console

from shardrun.launcher import cli
from shardrun.launcher.diagnostics.data_display import print_data
from support.preparing import assistant, chat, user
from support.tiny import make_model, make_tokenizer, write_rows


@pytest.fixture
def shardrun(monkeypatch, capsys, tmp_path):
    def run(*words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["shardrun", *map(str, words)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def words(tmp_path, tiny_llama):
    rows = [
        chat(user(q), assistant(a))
        for q, a in [("q", "[red]\x1b[2J"), ("r", "b"), ("r", "b"), ("x" * 99, "c")]
    ]
    train = write_rows(tmp_path / "train.jsonl", rows)
    held = write_rows(
        tmp_path / "held.jsonl",
        [rows[1], chat(user("q"), assistant("other")), chat(user("s"), assistant("d"))],
    )
    return ["data", "--model", tiny_llama, "--data", train, f"data.eval={held}", "data.max_length=40"]


def test_json_is_one_document_with_the_counts_and_the_rows(words, tmp_path):
    command = [sys.executable, "-m", "shardrun.launcher", *map(str, words), "--rows", "9", "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    train, held, rows = found["train"], found["eval"], found["rows"]
    assert (train["examples"], train["skipped"], train["truncated"], held["examples"]) == (3, 1, 0, 3)
    assert (
        rows[1]["input_ids"] == make_tokenizer().apply_chat_template([user("r"), assistant("b")])["input_ids"]
    )
    assert train["tokens"] == sum(len(row["input_ids"]) for row in rows)
    assert train["labels"] == sum(label != -100 for row in rows for label in row["labels"])
    assert sum(part["examples"] for part in train["histogram"]) == 3
    assert train["duplicates"] == {
        "rows": 1,
        "first": [[f"{tmp_path}/train.jsonl, line {n}" for n in (3, 2)]],
    }
    assert (held["also_in_train"]["rows"], held["prompt_also_in_train"]["rows"]) == (1, 2)


def test_the_trained_tokens_are_marked_and_a_row_s_text_stays_text(shardrun, words):
    status, shown, _ = shardrun(*words)
    assert status == 0
    assert "assistant\n⟦[red]\\x1b[2J<|im_end|>⟧" in shown and "\x1b" not in shown
    assert "0 rows are cut and 1 set aside" in shown and "also in train" in shown
    terminal = io.StringIO()
    print_data(
        json.loads(shardrun(*words, "--json")[1]),
        Console(file=terminal, color_system="standard", no_color=False),
    )
    assert "\x1b[1;32mb<|im_end|>\x1b[0m" in terminal.getvalue()


def test_label_balance(shardrun, tmp_path):
    model = make_model(tmp_path / "bert", "bert", weights=False)
    (tmp_path / "rows.csv").write_text("text;label\na;yes\nb;no\nc;yes\n")
    words = ["data", "--model", model, "--data", "rows.csv", "task=text-classification"]
    found = json.loads(shardrun(*words, "--json")[1])
    assert (found["train"]["label_balance"], found["eval"]["examples"]) == ({"no": 1, "yes": 2}, 0)
    assert f"yes  2  {'#' * 40}\n   no  1  {'#' * 20}\n" in shardrun(*words)[1]


GOOD = json.dumps(chat(user("q"), assistant("a"))) + "\n"


@pytest.mark.parametrize("command", ["data", "train"])
@pytest.mark.parametrize(
    ("content", "override", "message"),
    [
        ("", "data.seed=0", "rows.jsonl is empty"),
        (GOOD * 2 + '{"messages": [\n' + GOOD, "data.seed=0", "rows.jsonl, line 3: not valid JSON"),
        (
            GOOD + GOOD.replace("assistant", "robot"),
            "data.seed=0",
            "rows.jsonl, line 2: message 2: unknown role 'robot'",
        ),
        ('{"prompt": "q"}\n', "data.seed=0", "rows.jsonl, line 1: the column for the response is missing"),
        (GOOD, "data.columns.messages=mesages", "rows.jsonl, line 1: data.columns.messages names 'mesages'"),
        (GOOD, "data.max_lenght=9", "Unknown key data.max_lenght. Did you mean data.max_length?"),
        (GOOD, "data.eval=row.jsonl", "row.jsonl does not exist. Did you mean rows.jsonl?"),
    ],
    ids=["empty", "broken", "role", "column", "named column", "key", "path"],
)
def test_a_fault_exits_2_and_is_named(shardrun, tiny_llama, tmp_path, command, content, override, message):
    (tmp_path / "rows.jsonl").write_text(content)
    status, _, error = shardrun(command, "--model", tiny_llama, "--data", "rows.jsonl", override)
    assert status == 2
    assert message in error
