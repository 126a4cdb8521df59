"""A row that is too much to tokenize is refused by name, before anything is tokenized."""

import pytest

from shardrun.trainer.data import row_sizes
from shardrun.trainer.data.tokenizer import Tokenizer
from shardrun.trainer.util.errors import UserError
from support.preparing import prepared
from support.tiny import WORDS, write_rows

PAIR = {"prompt": "a", "responses": ["red", "blue"]}
LONG = "cat " * 1_100_000


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([{"prompt": "a", "response": text} for text in ("red", LONG)], {}, "characters in one example"),
        (
            [{"text": text, "label": text[0]} for text in ("red", LONG)],
            {"task": "text-classification"},
            "one example",
        ),
        (
            [PAIR, {"prompt": LONG[:2_000_000], "responses": WORDS[:30]}],
            {"objective": "dpo"},
            "30 replies, each",
        ),
        ([PAIR, PAIR | {"responses": list(map(str, range(10_000)))}], {"objective": "dpo"}, "10,000 replies"),
    ],
)
def test_an_oversized_row_is_refused(tiny_llama, tmp_path, monkeypatch, rows, keys, message):
    monkeypatch.delattr(Tokenizer, "tokenize")
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: the row.*{message}"):
        prepared(tiny_llama, write_rows(tmp_path / "rows.jsonl", rows), **keys)


def test_a_long_document_is_tokenized_in_pieces_to_the_same_tokens(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(row_sizes, "MOST_CHARACTERS", 5000)
    text = "".join(word + (" ", ".\n\n", "   ")[at % 7 % 3] for at, word in enumerate(WORDS * 60))
    encoder, data = prepared(tiny_llama, write_rows(tmp_path / "rows.jsonl", [{"text": text}]))
    learned = [token for at in range(len(data.train)) for token in data.train[at].input_ids[1:].tolist()]
    assert learned[:-1] == encoder.tokenizer.hf.encode(text, add_special_tokens=False)
