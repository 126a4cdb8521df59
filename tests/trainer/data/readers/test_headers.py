"""Tables without a header, and columns by position."""

import re

import openpyxl
import pytest

from shardrun.trainer.util.errors import UserError
from support.preparing import prepared
from support.tiny import make_model

ROWS = [("good, and fast", "1"), ("slow", "2"), ("good, and fast", "1")]
BY_NUMBER = {"data__columns": {"text": 1, "label": 2}}
FORMATS = [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";"), ("a.xlsx", "")]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("bert"), "bert", weights=False)

    def rows(file, **keys):
        encoder, data = prepared(model, file, task="text-classification", **keys)
        examples = [data.train[at] for at in range(len(data.train))]
        decode = encoder.tokenizer.hf.decode
        found = [
            (decode(each.input_ids[1:-1]).replace(" ,", ","), data.label_names[each.labels[0]])
            for each in examples
        ]
        return found, " ".join(data.notices)

    return rows


def table(path, rows, separator):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        quoted = ([f'"{cell}"' if separator in cell else cell for cell in row] for row in rows)
        path.write_text("".join(separator.join(row) + "\n" for row in quoted))
    return path


@pytest.mark.parametrize(("name", "separator"), FORMATS)
def test_a_missing_header_is_named_and_every_row_can_be_read(read, tmp_path, name, separator):
    file = table(tmp_path / name, ROWS, separator)
    for keys in ({}, BY_NUMBER):
        with pytest.raises(UserError, match=r"the header is missing.*data.header=false"):
            read(file, **keys)
    assert read(file, data__header=False, **BY_NUMBER) == (ROWS, "")


@pytest.mark.parametrize(("name", "separator"), FORMATS)
def test_a_title_above_a_table_without_a_header_is_skipped_with_a_notice(read, tmp_path, name, separator):
    file = table(tmp_path / name, [("Reviews",), ("May 2024",), (), *ROWS], separator)
    found, notices = read(file, data__header=False, **BY_NUMBER)
    assert found == ROWS
    assert re.search("the table starts on (line|row) 4; what stands above it is not data", notices)


@pytest.mark.parametrize(("name", "separator"), FORMATS[:3])
def test_a_first_row_without_its_label_is_no_title(read, tmp_path, name, separator):
    file = table(tmp_path / name, [("slow", ""), *ROWS], separator)
    found, notices = read(file, data__header=False, **BY_NUMBER)
    assert found == ROWS
    assert ("1 row set aside" in notices, "the table starts" in notices) == (True, False)


def test_a_comma_in_the_last_text_does_not_make_a_title_of_the_rows_before(read, tmp_path):
    rows = [("slow", "2"), ("fast", "1"), ("good, and fast", "1")]
    assert read(table(tmp_path / "a.txt", rows, "\t"), data__header=False, **BY_NUMBER) == (rows, "")


def test_a_source_has_its_own_say(read, tmp_path):
    source = {
        "path": str(table(tmp_path / "a.tsv", ROWS, "\t")),
        "header": False,
        "columns": {"text": 1, "label": 2},
    }
    assert read(source)[0] == ROWS


def test_numbers_count_a_column_that_has_no_name(read, tmp_path):
    rows = [("", "avis", "note"), *((str(at), *row) for at, row in enumerate(ROWS))]
    found, notices = read(table(tmp_path / "a.csv", rows, ","), data__columns={"text": 2, "label": 3})
    assert found == ROWS
    assert "line 1 is read as the header" in notices


def test_a_column_that_is_named_by_a_number_wins(read, tmp_path):
    file = table(tmp_path / "a.csv", [("0", "1"), *ROWS], ",")
    assert read(file, data__columns={"text": 0, "label": 1})[0] == ROWS


def test_a_number_beyond_the_last_column(read, tmp_path):
    with pytest.raises(UserError, match="names '3', but the columns are '1', '2'"):
        read(table(tmp_path / "a.tsv", ROWS, "\t"), data__header=False, data__columns={"text": 1, "label": 3})
