"""A column of split names divides its file."""

import re

import pytest

from shardrun.trainer.util.errors import UserError
from support.preparing import advice, prepared, texts
from support.tiny import make_model, write_rows

SPLITS = ["train"] * 120 + ["Dev"] * 3 + ["test"] * 2


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("bert"), "bert", weights=False)


def write(tmp_path, splits=SPLITS, column="split"):
    rows = [{column: name, "text": f"cat {name}", "label": at % 2} for at, name in enumerate(splits)]
    return str(write_rows(tmp_path / "rows.jsonl", rows))


@pytest.mark.parametrize("named", [{}, {"split": "train"}])
def test_each_key_takes_its_own_rows_of_a_sorted_file(bert, tmp_path, named):
    file = write(tmp_path)
    _, data = prepared(
        bert, {"path": file, **named}, task="text-classification", data__eval=file, data__test=file
    )
    assert (len(data.train), len(data.eval), len(data.test)) == (120, 3, 2)
    assert data.eval.origin(0).endswith("line 121")
    assert set(data.split_columns) == {"split"}
    assert "not the 5 of 'dev', 'test'" in data.notices[0]


def test_a_column_of_another_name_is_refused_until_the_job_says_what_it_is(tiny_llama, tmp_path):
    file = write(tmp_path, column="Partition")
    with pytest.raises(UserError, match="holds the names of splits") as caught:
        prepared(tiny_llama, file)
    encoder, data = prepared(
        tiny_llama, file, data__columns={"split": advice(caught.value, "data.columns.split")}
    )
    assert set(texts(encoder, data.train)) == {"<s>cat train<|endoftext|>"}
    assert len(prepared(tiny_llama, file, data__ignore=advice(caught.value, "data.ignore"))[1].train) == 125


def test_a_file_without_training_rows_says_which_it_has(tiny_llama, tmp_path):
    file = write(tmp_path, SPLITS[120:])
    with pytest.raises(UserError, match=r"No row of .* has 'train'") as caught:
        prepared(tiny_llama, file)
    source = {"path": file, "split": advice(caught.value, "data.train.split")}
    assert len(prepared(tiny_llama, source)[1].train) == 3
    assert len(prepared(tiny_llama, file, data__ignore=advice(caught.value, "data.ignore"))[1].train) == 5


@pytest.mark.parametrize("splits", [["test"] * 4, ["easy", "hard"] * 2])
def test_a_column_that_names_one_split_or_none_divides_nothing(tiny_llama, tmp_path, splits):
    _, data = prepared(tiny_llama, write(tmp_path, splits))
    assert (len(data.train), data.split_columns) == (4, ())


def test_the_files_of_one_source_are_divided_together(tiny_llama, tmp_path):
    for name, split in (("a", "train"), ("b", "test")):
        write_rows(tmp_path / f"{name}.jsonl", [{"text": "the cat", "split": split}] * 2)
    assert len(prepared(tiny_llama, tmp_path / "*.jsonl")[1].train) == 2


@pytest.mark.parametrize(
    ("name", "train", "test"),
    [
        ("is_test", False, True),
        ("isTrain", 1, 0),
        ("set", None, "test"),
        ("part", "training", "held-out"),
        ("Usage", "Training", "PublicTest"),
        ("划分", "训练集", "测试集"),
        ("splitset_label", 1, 2),
    ],
)
def test_other_ways_to_mark_a_split_are_refused_and_then_read_as_advised(
    tiny_llama, tmp_path, name, train, test
):
    rows = [{"text": text, name: split} for text, split in (("red", train), ("cat", test), ("blue", train))]
    file = write_rows(tmp_path / "marked.jsonl", rows)
    with pytest.raises(UserError) as caught:
        prepared(tiny_llama, file)
    keys = {"data__columns": {"split": advice(caught.value, "data.columns.split")}}
    if "data.train.split" in str(caught.value):
        keys["data__train__split"] = advice(caught.value, "data.train.split")
    encoder, data = prepared(tiny_llama, file, **keys)
    assert [re.sub("<.*?>", "", text) for text in texts(encoder, data.train)] == ["red", "blue"]
