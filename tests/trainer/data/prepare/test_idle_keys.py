"""Every `data` key takes effect or is refused."""

import pytest

from shardrun.trainer.util.errors import UserError
from support.preparing import prepared
from support.tiny import make_model, write_rows

ROWS = [{"text": "the cat", "label": "a", "topic": "b"}, {"text": "the dog", "label": "b", "topic": "b"}]
CLASSES = {"task": "text-classification"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), weights=False)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ({}, {"data__labels": ["a", "b"]}, "data.labels has no meaning for causal-lm"),
        ({}, {"data__prefix": "say: "}, "data.prefix has no meaning"),
        ({}, {"data__max_target_length": 9}, "data.max_target_length has no meaning"),
        ({}, CLASSES | {"data__stride": 4}, "data.stride has no meaning"),
        ({}, CLASSES | {"data__system": "Be brief."}, "data.system has no meaning"),
        ({}, CLASSES | {"data__train_on": "last"}, "data.train_on has no meaning"),
        (
            {},
            CLASSES | {"data__stratify": True, "data__problem": "regression"},
            "data.stratify is for classes",
        ),
        ({}, {"data__system": "Be brief."}, "data.system is for chats"),
        ({}, {"data__train_on": "last"}, "data.train_on is for replies"),
        ({}, {"data__header": False}, "data.header is for tables"),
        ({}, {"data__ignore": ["topik"]}, "data.ignore names 'topik', which no row has. Use 'topic'"),
        ({}, {"data__columns": {"mask": "keep"}}, "data.columns.mask names 'keep', which no row has"),
        ({}, {"data__columns": {"split": "part"}}, "data.columns.split names 'part', which no row has"),
        ({}, {"data__columns": {"score": "label"}}, "data.columns.score is not a role"),
        ({}, {"data__columns": {"text": "text", "tools": "topic"}}, "data.columns.tools names 'topic'"),
        ({}, {"data__columns": {"text": "text"}, "data__ignore": ["text"]}, "both in data.columns.text and"),
        ({"subset": "main"}, {}, "`subset` has no meaning"),
        ({"revision": "main"}, {}, "`revision` has no meaning"),
        ({"header": True}, {}, "`header` has no meaning"),
        ({"split": "test"}, {}, "has no split named 'test'"),
    ],
)
def test_a_key_without_effect_is_refused_unless_its_run_has_begun(model, tmp_path, source, keys, message):
    source = {"path": str(write_rows(tmp_path / "rows.jsonl", ROWS)), **source}
    with pytest.raises(UserError, match=message):
        prepared(model, source, output=str(tmp_path / "new"), **keys)
    if "data__columns" not in keys and "data__problem" not in keys:
        assert len(prepared(model, source, begun=True, **keys)[1].train) == 2
        with pytest.raises(UserError, match=message):
            prepared(model, source, output=str(tmp_path / "new"), **keys)


def test_keys_of_the_scored_sources(model, tmp_path):
    file = str(write_rows(tmp_path / "rows.jsonl", ROWS))
    with pytest.raises(UserError, match="`weight` is for training"):
        prepared(model, file, data__eval={"path": file, "weight": 2})
    notices = prepared(model, file, data__eval=file, data__eval_size=1)[1].notices
    assert any("data.eval takes the place" in notice for notice in notices)
