"""Files as people save them give the rows of a clean file, or a message that names the cause."""

import csv
import gzip
import io
import json
import time

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from shardrun.trainer.config.data import Source
from shardrun.trainer.data.readers import json_files
from shardrun.trainer.data.readers.rows import MAX_ROW_CHARACTERS, Reading, as_text, keyed
from shardrun.trainer.data.readers.sources import find_parts
from shardrun.trainer.util.errors import UserError

KNOWN = frozenset({"prompt", "response", "text"})
ROWS = [
    {"prompt": "Café, s'il vous plaît", "response": "007"},
    {"prompt": 'Say "no"; twice', "response": "NA"},
    {"prompt": "two\nlines", "response": "null"},
]
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def read(path, plain_text="table", purpose="train", passage=1000, **source):
    reading = Reading(KNOWN, plain_text, passage)
    parts = find_parts(Source(path=str(path), **source), purpose)
    return [keyed(row.values) for part in parts for row in part.rows(reading)]


def saved(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def table(rows=ROWS, header=("prompt", "response"), **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n", **dialect}).writerows(
        [header, *(row.values() for row in rows)]
    )
    return stream.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FORMS = {
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "declared.csv": "sep=|\n" + table(delimiter="|"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "Support text, March\nExported by hand\n\n" + table(),
    "blank.csv": table(ROWS[:1]) + "\n,\n  \n" + table(ROWS[1:]) + "\n\n",
    "header.CSV": table(header=(" Prompt ", "RESPONSE")),
    "table.txt": table(delimiter="\t"),
    "clean.jsonl": lines(),
    "blank.jsonl": "\n" + lines().replace("}\n", "}\n \n"),
    "lines.json": lines(),
    "lines.txt": lines(),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "one-line.json": json.dumps(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1.5, "data": ROWS, "note": "x"}),
    "pandas.json": json.dumps({name: {str(n): row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_encoding_and_line_end_gives_the_same_rows(folder, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        for line_end in ("\n", "\r\n", "\r"):
            content = FORMS[name].replace("\n", line_end).encode(encoding)
            assert read(saved(folder / name, content)) == ROWS, (encoding, line_end)
    assert read(saved(folder / f"{name}.gz", gzip.compress(content))) == ROWS


cells = st.text(
    st.characters(codec="utf-8", exclude_characters="\r\x00\ufeff"), max_size=30
) | st.sampled_from(["NA", "null", "007", "1.10", "TRUE", '"', 'a;b,c\td"', "[1]", "#N/A", "\u2028"])
tables = st.lists(st.fixed_dictionaries({"prompt": cells.map("p{}".format), "response": cells}), min_size=1)


@seeded
@given(tables, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans())
def test_any_table_is_read_as_written(folder, rows, delimiter, encoding, windows):
    rows = [dict(sorted(row.items())) for row in rows]
    content = table(
        rows, delimiter=delimiter, lineterminator="\r\n" if windows else "\n", quoting=csv.QUOTE_MINIMAL
    )
    assert read(saved(folder / "any.csv", content, encoding)) == rows


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | cells,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(cells, inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(
    st.lists(st.fixed_dictionaries({"text": cells, "more": values}), min_size=1, max_size=5),
    st.sampled_from([None, 1]),
    st.booleans(),
    st.integers(1, 40),
)
def test_any_json_is_read_as_written_wherever_its_blocks_end(folder, rows, indent, escaped, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_BLOCK_CHARACTERS", block)
        for content in (rows, {"count": 12.25, "data": rows}):
            text = json.dumps(content, indent=indent, ensure_ascii=escaped)
            assert read(saved(folder / "any.json", text)) == rows
    assert read(saved(folder / "any.jsonl", lines(rows))) == rows


@seeded
@given(st.sampled_from(sorted(FORMS)), st.integers(0, 150), st.integers(0, 20), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(folder, name, at, lost, inserted):
    content = FORMS[name].encode()
    path = saved(folder / name, content[:at] + inserted + content[at + lost :])
    try:
        assert all(isinstance(row, dict) for row in read(path))
    except UserError as error:
        assert str(path) in str(error)


@seeded
@given(st.text("ab \n", min_size=1, max_size=300).map("a{}a\n".format), st.integers(8, 60))
def test_a_document_is_cut_into_passages_without_loss(folder, text, size):
    passages = read(saved(folder / "book.txt", text), "passages", passage=size)
    assert "".join(passage["text"] for passage in passages) == text
    assert [passage["ends_the_file"] for passage in passages] == [False] * (len(passages) - 1) + [True]


def test_numbers_in_json_keep_their_spelling(folder):
    rows = read(saved(folder / "n.jsonl", '{"text": 1.10}\n{"text": 7}\n{"text": 1e3}\n{"text": false}\n'))
    assert [as_text(row["text"], "text") for row in rows] == ["1.10", "7", "1e3", "false"]


def test_quotes_in_an_unquoted_tsv_are_text(folder):
    rows = read(saved(folder / "raw.tsv", 'prompt\tresponse\n"Hi" he said\t5" nails\n"open\tb\nc\tshut"\n'))
    assert [list(row.values()) for row in rows] == [
        ['"Hi" he said', '5" nails'],
        ['"open', "b"],
        ["c", 'shut"'],
    ]


def test_a_workbook_is_read_as_it_is_shown(folder):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Rows")
    for cells in (
        ["Our rows"],
        [],
        ["Prompt", "Response"],
        ["agent", 7],
        [],
        ["count", 12.0],
        ["word", "NA"],
    ):
        sheet.append(cells)
    sheet["B4"].number_format = "000"
    book.save(folder / "book.xlsx")
    assert [as_text(row["response"], "") for row in read(folder / "book.xlsx")] == ["007", "12", "NA"]
    book.copy_worksheet(sheet)
    book.save(folder / "book.xlsx")
    with pytest.raises(UserError, match="subset"):
        read(folder / "book.xlsx")
    assert len(read(folder / "book.xlsx", subset="rows")) == 3


def test_parquet_adds_no_null_keys_from_other_rows(folder):
    rows = [{"call": {"city": "Oslo"}}, {"call": {"days": 3}}]
    parquet.write_table(pa.Table.from_pylist(rows), folder / "calls.parquet")
    assert read(folder / "calls.parquet") == rows


def test_save_to_disk_gives_the_split_asked_for_with_classes_by_name(tmp_path):
    import datasets

    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    )
    splits = {"train": {"text": ["a", "b"], "label": [1, 0]}, "validation": {"text": ["c"], "label": [-1]}}
    datasets.DatasetDict(
        {n: datasets.Dataset.from_dict(c, features) for n, c in splits.items()}
    ).save_to_disk(tmp_path)
    assert read(tmp_path) == [{"text": "a", "label": "yes"}, {"text": "b", "label": "no"}]
    assert read(tmp_path, purpose="eval") == [{"text": "c", "label": None}]
    with pytest.raises(UserError, match="no split named 'test'"):
        read(tmp_path, purpose="test")


def test_a_folder_of_splits_never_gives_test_rows_for_training(tmp_path):
    for name in ("train-0.jsonl", "train-1.jsonl", "test.jsonl"):
        saved(tmp_path / name, lines([{"text": name}]))
    saved(tmp_path / "README.md", "About")
    assert [row["text"] for row in read(tmp_path)] == ["train-0.jsonl", "train-1.jsonl"]
    assert [row["text"] for row in read(tmp_path, purpose="eval")] == ["test.jsonl"]
    assert len(read(tmp_path / "*.jsonl")) == 3
    saved(tmp_path / "more.jsonl", lines())
    with pytest.raises(UserError, match="Say which to read"):
        read(tmp_path)


def test_conll_keeps_hashtags_and_skips_comments(folder):
    content = "-DOCSTART- -X- O\n\n# sent_id = 1\n#tbt NN O\nOslo NNP I-LOC\n\t\n# SYM O\n"
    assert read(saved(folder / "tags.txt", content), "conll") == [
        {"tokens": ["#tbt", "Oslo"], "tags": ["O", "I-LOC"]},
        {"tokens": ["#"], "tags": ["O"]},
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a",\n{"text": "b"}\n', "line 1: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n5\n', "line 2: a row should be an object"),
        ("a.json", '[{"text": "a"},\n{"text": b}]', r"row 2 \(line 2\): not valid JSON"),
        ("a.json", '[{"text": "a"}', "cut short"),
        ("a.jsonl", '{"text": "a"}\n{"text": ' + "[" * 101 + "]" * 101 + "}\n", "line 2: .* 100 levels"),
        ("a.json", "[" * 100_000, "100 levels"),
        ("a.csv", "prompt,response\na,b\nc,d,e\n", "line 3: the row has 3 cells"),
        ("a.csv", 'prompt,response\na,b\n"c,d\ne,f\n', "line 3: a quote is not closed"),
        ("a.csv", "prompt,response,Response\na,b,c\n", "two columns are named 'response'"),
        ("a.jsonl.gz", gzip.compress(lines().encode())[:-12], "whole"),
        ("a.parquet", b"PAR1 and no more", "damaged"),
        ("a.xlsx", b"text", "not an Excel workbook"),
        ("a.pdf", b"%PDF-1.7", "no format that can be read"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.conll", "a\tO\nb\n", "line 2: 'b' should have 2 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_faulty_file_is_named_with_its_row(folder, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(saved(folder / name, content))


@pytest.mark.parametrize("layout", ["{0}\n{0}\n", "[{0}, {0}]"])
@pytest.mark.parametrize(("word", "said"), [("NaN", 1), ("Infinity", 1), ("-Infinity", 1), ("null", 0)])
def test_a_number_that_json_lacks_is_null_with_a_notice(folder, layout, word, said):
    path = saved(folder / "constants.json", layout.format(f'{{"text": "NaN", "call": {{"limit": {word}}}}}'))
    notices = set()
    (part,) = find_parts(Source(path=str(path)), "train")
    rows = [row.values for row in part.rows(Reading(KNOWN, notify=notices.add))]
    assert rows == [{"text": "NaN", "call": {"limit": None}}] * 2
    assert [f"holds {word}," in notice for notice in notices] == [True] * said


@pytest.mark.parametrize("start", ['{"text": "a"}\n{"text": "', '[{"text": "'])
def test_a_row_over_the_limit_is_refused_quickly(tmp_path, start):
    path = saved(tmp_path / "huge.jsonl", start + "a" * (MAX_ROW_CHARACTERS + 10))
    began = time.process_time()
    with pytest.raises(UserError, match="longer than the limit"):
        read(path)
    assert time.process_time() - began < 5
    path.unlink()
