"""Entities that are given as character spans."""

import pytest

from shardrun.trainer.data.labels.spans import tagged_words
from shardrun.trainer.util.errors import UserError
from support.preparing import prepared
from support.tiny import make_model, write_rows

TEXT = "Visit New York, or Oslo."
WORDS = ["Visit", "New", "York", ",", "or", "Oslo", "."]
TAGS = ["O", "B-LOC", "I-LOC", "O", "O", "B-LOC", "O"]


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans")
    model = make_model(folder / "model", "bert", weights=False)

    def with_rows(*rows):
        file = str(write_rows(folder / "rows.jsonl", rows))
        return prepared(model, file, task="token-classification", data__eval=file)

    return with_rows


@pytest.mark.parametrize(
    ("column", "span"),
    [
        ("label", lambda start, end: [start, end, "LOC"]),
        ("entities", lambda start, end: {"id": 1, "start_offset": start, "end_offset": end, "label": "LOC"}),
        ("spans", lambda start, end: {"start": start, "end": end, "label": "LOC"}),
        (
            "label",
            lambda start, end: {"start": start, "end": end, "text": TEXT[start:end], "labels": ["LOC"]},
        ),
    ],
)
def test_the_forms_that_annotation_tools_write(prepare, column, span):
    rows = {"text": "Nothing here", column: []}, {"text": TEXT, column: [span(19, 23), span(6, 14)]}
    encoder, data = prepare(*rows)
    assert data.eval.details(0)["tags"] == ["O", "O"]
    assert (data.eval.details(1)["words"], data.eval.details(1)["tags"]) == (WORDS, TAGS)
    assert encoder.encode_typed(TEXT, None)[0].details["words"] == WORDS


@pytest.mark.parametrize(
    ("text", "spans", "expected"),
    [
        ("去北京了", [[1, 3, "X"]], (list("去北京了"), ["O", "B-X", "I-X", "O"], False)),
        ("Oslos port", [[0, 4, "X"]], (["Oslo", "s", "port"], ["B-X", "O", "O"], True)),
        ("a b c", [[1, 4, "X"], [4, 5, "X"]], (["a", "b", "c"], ["O", "B-X", "B-X"], False)),
        ("दिल्ली में", [[0, 6, "X"]], (["दिल्ली", "में"], ["B-X", "O"], False)),
    ],
)
def test_words_in_other_scripts_and_spans_that_miss_a_words_edge(text, spans, expected):
    assert tagged_words(text, spans) == expected


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([[6, 14, "LOC"], [10, 14, "ORG"]], "'New York' and 'York' overlap"),
        ([[19, 99, "LOC"]], "in a text of 24 characters"),
        ([{"start": 5, "end": 12, "text": "New York", "label": "LOC"}], "covers ' New Yo'"),
        ([[6, 14]], "is not a span"),
        ([{"start": [1, 2], "end": 3, "label": "LOC"}], "holds a list"),
    ],
)
def test_wrong_spans_are_named_with_their_line(prepare, spans, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        prepare({"text": TEXT, "label": spans})
