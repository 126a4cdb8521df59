"""A table shows every cell as it is, whatever the terminal."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardrun.trainer.util.text_table import format_table, visible


def test_columns_align_by_the_cells_that_a_character_fills():
    rows = [("label", "rows", ""), ("日本語", "1,200", "###"), ("e\u0301", "7", "#")]
    assert format_table(rows, right=[1], indent=2).split("\n") == [
        "  label    rows",
        "  日本語  1,200  ###",
        "  e\u0301           7  #",
    ]


@pytest.mark.parametrize("environment", [{"COLUMNS": "20"}, {"FORCE_COLOR": "1", "TERM": "dumb"}])
def test_text_stays_text_on_any_terminal(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    long = "a long cell " * 30 + "ends"
    shown = format_table([("[red]x[/red] :smile: [/]", long, "\x1b[2J")])
    assert shown == f"[red]x[/red] :smile: [/]  {long}  \\x1b[2J"


def test_only_the_last_column_wraps():
    rows = [("a key with spaces", "word " * 12), ("short", "x" * 50)]
    assert format_table(rows, width=59).split("\n") == [
        "a key with spaces  word word word word word word word word",
        "                   word word word word",
        "short              " + "x" * 40,
        "                   " + "x" * 10,
    ]


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(st.text(max_size=60), min_size=1, max_size=4), st.none() | st.integers(1, 80))
def test_no_character_is_lost(row, width):
    shown = format_table([row], right=[0], width=width)
    assert sorted("".join(shown.split())) == sorted("".join(visible("".join(row)).split()))
