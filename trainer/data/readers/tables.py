"""Reads CSV, TSV and Excel files. Cells stay as they were typed, with no type inference."""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from shardrun.trainer.data.readers.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Reading,
    Row,
    column_key,
    is_filled,
    listing,
)
from shardrun.trainer.data.readers.text_files import open_text, read_lines
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.packages import require_package

_HEADER_WITHIN_ROWS = 50
_LONGEST_NAME = 60
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_RULE = re.compile(r"[-=]{3,}")
# The bars of a special token such as `<|im_end|>` separate nothing.
_TOKEN_BARS = re.compile(r"<\|([^\s|<>]+)\|?>")

Cells = tuple[int, Sequence[Any]]
"""A row's number and its cells."""


class _Header(NamedTuple):
    """The rating of one row as a table's header. Of two candidates, the greater is the likelier."""

    known_names: int
    filled_cells: int
    earliness: int
    """The negated index of the row, so that the earlier row wins a tie."""


def _needs_several_cells(reading: Reading) -> bool:
    """Whether the job picks column 2 or later of a table without a header. A row of one cell is then a title."""
    return reading.header is False and max(reading.positions, default=1) > 1


def _find_header(rows: Sequence[Sequence[Any]], reading: Reading) -> _Header:
    def rate(index: int, cells: Sequence[Any]) -> _Header:
        names = {column_key(value) for value in cells if isinstance(value, str) and len(value) < 200}
        known = len(names & reading.known_columns)
        return _Header(known, sum(map(is_filled, cells)), -index)

    rated = [rate(index, cells) for index, cells in enumerate(rows)]
    if reading.header is False:  # The first row of data stands in for it.
        filled = [header._replace(known_names=0) for header in rated if header.filled_cells]
        if _needs_several_cells(reading):
            filled = [header for header in filled if len(rows[-header.earliness]) > 1] or filled
        return next(iter(filled), _Header(0, 0, 0))
    if not any(header.known_names for header in rated):
        fullest = max(rated, default=_Header(0, 0, 0))
        return next((header for header in rated if header.filled_cells > 1), fullest)
    # A row of data may happen to hold a column's name, so a later row must know more names to win.
    most = max(header.known_names for header in rated)
    best = [header for header in rated if header.known_names == most]
    return next((header for header in best if header.filled_cells > 1), best[0])


def _looks_like_data(header: Sequence[Any], below: Sequence[Sequence[Any]]) -> bool:
    """Whether a supposed header has a number or a sentence, or a value that its column has again further down."""
    cells = [str(value).strip() if is_filled(value) else "" for value in header]
    if cells in ([str(number + start) for number in range(len(cells))] for start in (0, 1)):
        return False  # pandas numbers the columns that have no names.
    others = [row for row in below if list(row) != list(header)]
    return any(
        re.fullmatch(r"-?[0-9]{1,3}([.,][0-9]+)*", value)
        or len(value) > _LONGEST_NAME
        or any(str(row[at]).strip() == value for row in others if at < len(row))
        for at, value in enumerate(cells)
        if value
    )


def _check_header(header: Sequence[Any], below: Sequence[Cells], place: str, reading: Reading) -> None:
    """Handles a header with no known column name: refuses it if it looks like data, or else says how it is read."""
    if _looks_like_data(header, [cells for _, cells in below]):
        raise UserError(
            f"{place}: the header is missing, since this row looks like data. Set data.header=false, and pick the "
            "columns by their numbers, such as data.columns.text=1. If it is the header, set data.header=true."
        )
    if reading.positions:
        reading.notify(
            f"{place} is read as the header: {listing(header)}. If it is data, set data.header=false."
        )


def _rows(table: Iterable[Cells], skip: int, name: str, unit: Any, reading: Reading) -> Iterator[Row]:
    table = iter(table)
    above = [cells for _, cells in islice(table, skip)]
    first = list(islice(table, _HEADER_WITHIN_ROWS))
    number, header = first[0] if first else (0, [])
    if reading.header is False:
        header, table = [str(at + 1) for at in range(len(header))], chain(first, table)
    else:
        table = chain(first[1:], table)
    names = [str(value).strip() if is_filled(value) else "" for value in header]
    if reading.header is None and not reading.known_columns.intersection(map(column_key, names)):
        _check_header(header, first[1:], f"{name}, {unit} {number}", reading)
    if any(is_filled(value) for cells in above for value in cells):
        start = "the table starts" if reading.header is False else "the header is"
        reading.notify(f"{name}: {start} on {unit} {number}; what stands above it is not data.")
    for position in reading.positions:
        if position <= len(names) and str(position) not in names:
            names[position - 1] = str(position)
    keys = [column_key(name) for name in names]
    if twice := [key for key in keys if keys.count(key) > 1 and key in reading.known_columns]:
        raise UserError(f"{name}, {unit} {number}: two columns are named {twice[0]!r}. Rename one.")
    while names and not names[-1]:
        names.pop()
    first_row = "first row" if reading.header is False else "header"
    for number, cells in table:
        filled = [value for value in cells if is_filled(value)]
        is_rule = len(filled) > 1 and all(isinstance(v, str) and _RULE.fullmatch(v.strip()) for v in filled)
        repeats_header = len(names) > 1 and list(cells) == list(header) and reading.header is not False
        if not filled or is_rule or repeats_header:
            continue
        if unit == "line" and any(map(is_filled, cells[len(names) :])):
            raise UserError(
                f"{name}, line {number}: the row has {len(cells)} cells, and the {first_row} {len(names)}. "
                "Put double quotes around text that holds the separator."
            )
        values = [*cells, *[None] * len(names)] if unit == "row" else cells
        yield Row({key: value for key, value in zip(names, values, strict=False) if key}, number, unit)


def _parse(lines: Iterable[str], path: Path, **dialect: Any) -> Iterator[Cells]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader, line = csv.reader(lines, **dialect), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        problem = (
            TOO_LARGE
            if "field limit" in str(error)
            else 'a quote is not closed, or stands alone inside quoted text. Write a quote in text as ""'
        )
        raise UserError(f"{path}, line {line}: {problem}.") from None


def _sniff(path: Path, encoding: str, reading: Reading, usual: str) -> tuple[dict[str, Any], _Header]:
    with open_text(path, encoding) as stream:
        start = _TOKEN_BARS.sub(r"<\1>", stream.read(2**17))
    declared = _SEPARATOR_LINE.fullmatch(start.partition("\n")[0])
    candidates = []
    for delimiter in declared[1] if declared else dict.fromkeys(usual + ",;\t|"):
        parsed = _parse(io.StringIO(start), path, delimiter=delimiter, skipinitialspace=True)
        rows = [cells for _, cells in islice(parsed, _HEADER_WITHIN_ROWS)]
        header = _find_header([[], *rows[1:]] if declared else rows, reading)
        width = len(rows[-header.earliness]) if rows else 0
        # If there is no header, rows above the start count too, or any separator could make titles of them.
        below = [cells for cells in rows[0 if reading.header is False else -header.earliness :] if cells]
        # Without a header, commas in a first text look like separators. True ones give every row one width.
        uneven = sum(len(cells) > width if header.known_names else len(cells) != width for cells in below)
        separates = (width if _needs_several_cells(reading) else header.filled_cells) > 1
        candidates.append(((header.known_names, separates, -uneven), delimiter, header))
    _, delimiter, header = max(candidates, key=lambda candidate: candidate[0])
    table = _parse(io.StringIO(start), path, delimiter=delimiter)
    _, names = next(islice(table, -header.earliness, None), (0, []))
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    return {"delimiter": delimiter, "skipinitialspace": spaced}, header


def known_header_names(path: Path, encoding: str, reading: Reading) -> int:
    """How many of the task's column names the file's header has, if it is read as a table."""
    return _sniff(path, encoding, reading, ",")[1].known_names


def _quotes_are_text(path: Path, encoding: str, skip: int, dialect: dict[str, Any]) -> bool:
    """Whether a TSV file's quotes are plain text, as many programs write it. Every line then has all the cells."""
    lines = islice(read_lines(path, encoding), skip, None)
    tabs = next(lines, "").count("\t")
    if any(line.count("\t") != tabs for line in lines if line.strip()):
        return False
    try:
        last = 0
        for line, _ in _parse(read_lines(path, encoding), path, strict=True, **dialect):
            if tabs and line > last + 1:
                return True
            last = line
    except UserError:
        return True
    return False


def read_delimited(path: Path, encoding: str, reading: Reading, usual: str = ",") -> Iterator[Row]:
    """Streams a CSV or TSV file. Its header row and its delimiter are detected, and `usual` is tried first."""
    dialect, header = _sniff(path, encoding, reading, usual)
    if dialect["delimiter"] == "\t" and _quotes_are_text(path, encoding, -header.earliness, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    table = _parse(read_lines(path, encoding), path, strict=True, **dialect)
    return _rows(table, -header.earliness, str(path), "line", reading)


def _shown(cell: Any) -> Any:
    """A cell's value as the spreadsheet shows it, where the stored one differs."""
    value = cell.value
    if isinstance(value, str):
        return value.replace("_x000D_\n", "\n").replace("\r\n", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if form := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
        digits, decimals, percent = (part or "" for part in form.groups())
        width = len(digits) + len(decimals) + bool(decimals)
        return f"{value * (100 if percent else 1):0{width}.{len(decimals)}f}{percent}"
    return int(value) if value == int(value) else float(f"{value:.15g}")


def _sheet_cells(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # Some writers state a size that is smaller than the sheet.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        # A formula's error is no value: the row is then set aside and counted, if the cell is needed.
        values = [None if cell.data_type == "e" and cell.value != "#N/A" else _shown(cell) for cell in cells]
        yield number, values


def read_workbook(
    path: Path, reading: Reading, sheet_name: str | None, split_names: Sequence[str]
) -> Iterator[Row]:
    """Streams the sheet `sheet_name`, or else the sheet with the most known columns. A split's name breaks a tie."""
    require_package("openpyxl", f"Reading the workbook {path}")
    import openpyxl

    with path.open("rb") as stream:
        try:
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, ValueError, OSError):
            raise UserError(
                f"{path} is not an Excel workbook, or is damaged. Save it as .xlsx again."
            ) from None
        headers = {
            sheet.title: _find_header(
                [c for _, c in islice(_sheet_cells(sheet), _HEADER_WITHIN_ROWS)], reading
            )
            for sheet in book.worksheets
        }
        most = max(header.known_names for header in headers.values())
        titles = [title for title, header in headers.items() if header.known_names == most]
        titles = [title for title in titles if column_key(title) in split_names] or titles
        if sheet_name is not None:
            titles = [title for title in headers if column_key(title) == column_key(sheet_name)]
        if not titles or (len(titles) > 1 and most):
            raise UserError(
                f"{path} has the sheets {listing(headers)}. Name the one to read as the source's `subset`."
            )
        yield from _rows(
            _sheet_cells(book[titles[0]]), -headers[titles[0]].earliness, str(path), "row", reading
        )
