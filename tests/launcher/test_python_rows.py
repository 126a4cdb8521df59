"""Rows that are given as Python objects are trained as they were written."""

import numpy as np
import pandas as pd
import pytest

from shardrun import launcher
from support.preparing import assistant, user

CHATS = [[user("a"), assistant("red")], [user("b"), assistant("blue")]]
SHORT = np.array([0.1, 2.5], np.float32)


def dataset(**columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


@pytest.mark.parametrize(
    ("make_rows", "trained"),
    [
        (lambda: CHATS, ["red", "blue"]),
        (lambda: pd.Series(CHATS), ["red", "blue"]),
        (lambda: pd.Series(["the cat", None, "a dog"], name="story"), ["the cat", "a dog"]),
        (lambda: pd.DataFrame({"prompt": ["a", "b", "c"], "response": [4, None, 12]}), ["4", "12"]),
        (lambda: pd.DataFrame({"prompt": ["a", "b"], "response": [4.0, 12.0]}), ["4.0", "12.0"]),
        (lambda: pd.DataFrame({"prompt": ["a", "b"], "response": SHORT}), ["0.1", "2.5"]),
        (lambda: [{"prompt": "a", "response": number} for number in SHORT], ["0.1", "2.5"]),
        (lambda: dataset(prompt=["a", "b"], response=SHORT), ["0.1", "2.5"]),
    ],
)
def test_rows_keep_their_meaning(tiny_llama, tmp_path, make_rows, trained):
    found = launcher.data(None, {"output": str(tmp_path / "run")}, model=str(tiny_llama), data=make_rows())
    pieces = [piece["text"] for row in found["rows"] for piece in row["pieces"] if piece["trained"]]
    assert [text.partition("<|")[0] for text in pieces] == trained
