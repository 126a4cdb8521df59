"""JSON lines, arrays and nested SQuAD files, told apart by content and read a row at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from shardrun.trainer.data.fields import is_harmless
from shardrun.trainer.data.readers.chat_keys import is_chat
from shardrun.trainer.data.readers.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Reading,
    Row,
    RowError,
    cell,
    column_key,
    is_filled,
    keyed,
    listing,
)
from shardrun.trainer.data.readers.text_files import open_text, read_lines
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.yaml_text import MAX_NESTING, WrittenNumber

# Keys under which a file's one object holds the rows.
_WRAPPERS = ("data", "rows", "records", "examples", "items", "instances", "samples")
_BLOCK_CHARACTERS = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels. Flatten it"


def _number(text: str) -> float:
    value = float(text)
    if repr(value) != text:
        value = WrittenNumber(value)
        value.text = text
    return value


class _NotFinite(Exception):
    """The text has `NaN` or `Infinity`, which Python writes although JSON has neither."""


def _refuse_constant(name: str) -> NoReturn:
    raise _NotFinite(name)


_DECODER = json.JSONDecoder(strict=False, parse_float=_number, parse_constant=lambda name: None)
_FINITE_DECODER = json.JSONDecoder(strict=False, parse_float=_number, parse_constant=_refuse_constant)


def _parse(text: str, start: int, path: Path, reading: Reading) -> tuple[Any, int]:
    try:
        return _FINITE_DECODER.raw_decode(text, start)
    except _NotFinite as name:
        reading.notify(
            f"{path} holds {name}, which is no JSON number and is read as null. To keep it, put it in quotes."
        )
    return _DECODER.raw_decode(text, start)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _decode(text: str, start: int, path: Path, reading: Reading) -> tuple[Any, int]:
    try:
        value, end = _parse(text, start, path, reading)
    except RecursionError:
        raise RowError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise RowError("a number has thousands of digits. Put it in quotes") from None
    brackets = text.count("[", start, end) + text.count("{", start, end)
    if brackets > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise RowError(_TOO_DEEP)
    if _ESCAPED_SURROGATE.search(text, start, end):
        mended, count = _SURROGATE.subn("\ufffd", json.dumps(value, ensure_ascii=False))
        if count:
            reading.notify(
                f"{path} holds halves of characters, such as a cut emoji. They are read as \ufffd."
            )
            value = _DECODER.decode(mended)
    return value, end


def _invalid(error: json.JSONDecodeError, place: str) -> RowError:
    near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
    problem = error.msg.removesuffix(" at").removesuffix(" starting")
    return RowError(f"not valid JSON ({problem} at {place}, near {near!r}). Fix or remove it")


class _Cursor:
    """Walks a JSON text of any size, holding one row of it at a time."""

    def __init__(self, stream: IO[str], path: Path, reading: Reading) -> None:
        self._stream, self._path, self._reading = stream, path, reading
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0
        self.row, self.start_line = 0, 1

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_ROW_CHARACTERS:
            raise RowError(TOO_LARGE)
        block = self._stream.read(max(_BLOCK_CHARACTERS, min(held, MAX_ROW_CHARACTERS + 1 - held)))
        self._line = self.line
        self._text, self._at, self._counted = self._text[self._at :] + block, 0, 0
        return bool(block)

    def peek(self) -> str:
        """Skips spaces, and returns the next character without consuming it, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def expect(self, character: str) -> None:
        if not self.take(character):
            found = "the end of the file, which may be cut short"
            if self.peek():
                found = f"{self.peek()!r} on line {self.line}"
            raise RowError(f"not valid JSON: expected {character!r} but found {found}. Fix the file")

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at, self._path, self._reading)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                at_the_edge = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (at_the_edge and self._read_more()):
                    raise _invalid(error, f"line {line}") from None
                continue
            # A number at the edge of the block may go on in the next.
            length = end - self._at
            if isinstance(value, int | float) and end > len(self._text) - 3 and self._read_more():
                continue
            self._at += length
            return value

    def items(self) -> Iterator[Any]:
        self.expect("[")
        while not self.take("]"):
            self.row += 1
            yield self.value()
            if self.peek() != "]":
                self.expect(",")


def _document(cursor: _Cursor, path: Path, reading: Reading) -> Iterator[tuple[Any, int, Any]]:
    while cursor.peek():
        line = cursor.start_line = cursor.line
        if cursor.peek() == "[":
            yield from ((item, cursor.row, "row") for item in cursor.items())
        elif cursor.take("{"):
            values: dict[str, Any] = {}
            wraps = False
            while not cursor.take("}"):
                key = str(cursor.value())
                cursor.expect(":")
                is_row = not reading.known_columns.isdisjoint(keyed(values))
                if column_key(key) in _WRAPPERS and cursor.peek() == "[" and not is_row:
                    wraps = True
                    yield from ((item, cursor.row, "row") for item in cursor.items())
                else:
                    values[key] = cursor.value()
                if cursor.peek() != "}":
                    cursor.expect(",")
            if not wraps:
                yield from _object_rows(values, line)
            elif unused := [
                name for name, value in values.items() if is_filled(value) and not is_harmless(name)
            ]:
                reading.notify(f"{path}: only its rows are read, and not {listing(unused)} beside them.")
        else:
            yield cursor.value(), line, "line"
        cursor.take(",")


def _object_rows(values: dict[str, Any], line: int) -> Iterator[tuple[Any, int, Any]]:
    """Yields the object as one row or, if it is a pandas table whose columns map row numbers to values, its rows."""
    columns = list(values.values())
    if columns and all(isinstance(c, dict) and c and all(map(str.isdigit, c)) for c in columns):
        for number, key in enumerate(columns[0], 1):
            yield {name: column.get(key) for name, column in values.items()}, number, "row"
    else:
        yield values, line, "line"


def _lines(path: Path, encoding: str, reading: Reading) -> Iterator[tuple[Any, int, Any]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        text, at = line.strip().removesuffix(","), 0
        try:
            while at < len(text):
                try:
                    value, at = _decode(text, at, path, reading)
                except json.JSONDecodeError as error:
                    raise _invalid(error, f"character {error.pos + 1}") from None
                yield value, number, "line"
                at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        except RowError as error:
            raise UserError(f"{path}, line {number}: {error}.") from None


def holds_json_lines(path: Path, encoding: str) -> bool:
    """Whether the first line is a whole row, and more lines follow."""
    with open_text(path, encoding) as stream:
        lines = (line for line in iter(lambda: stream.readline(_BLOCK_CHARACTERS), "") if line.strip())
        try:
            first = _DECODER.decode(next(lines, "").strip().removesuffix(","))
        except (ValueError, RecursionError):
            return False
        if isinstance(first, list):
            return is_chat(first)
        return isinstance(first, dict) and next(lines, None) is not None


def _values(path: Path, encoding: str, reading: Reading) -> Iterator[tuple[Any, int, Any]]:
    if holds_json_lines(path, encoding):
        yield from _lines(path, encoding, reading)
        return
    with open_text(path, encoding) as stream:
        cursor = _Cursor(stream, path, reading)
        try:
            yield from _document(cursor, path, reading)
        except RowError as error:
            place = f"row {cursor.row} (line {cursor.line})" if cursor.row else f"line {cursor.start_line}"
            raise UserError(f"{path}, {place}: {error}.") from None


def _squad_questions(article: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for paragraph in map(keyed, article["paragraphs"]):
        shared = {"title": None, **article, **paragraph}
        shared = {name: value for name, value in shared.items() if name not in ("paragraphs", "qas")}
        for question in cell(paragraph, "qas"):
            yield {**shared, "context": cell(paragraph, "context"), **question}


def read_json(path: Path, encoding: str, reading: Reading) -> Iterator[Row]:
    """Streams the rows of a JSON or JSON lines file. A SQuAD file gives one row per question, numbered throughout."""
    questions = 0
    for value, number, unit in _values(path, encoding, reading):
        if isinstance(value, str):
            value = {"text": value}
        elif isinstance(value, list) and is_chat(value):
            value = {"messages": value}
        elif not isinstance(value, dict):
            raise UserError(
                f"{path}, {unit} {number}: a row should be an object such as "
                f'{{"text": "..."}}, not {json.dumps(value)[:40]}. Fix or remove it.'
            )
        if len(value) > 3 or not _is_article(article := keyed(value)):
            yield Row(value, number, unit)
            continue
        try:
            for question in _squad_questions(article):
                questions += 1
                yield Row(question, questions, "row")
        except (RowError, TypeError, AttributeError):
            raise UserError(
                f"{path}, article {number}: each paragraph needs a `context` and a list of `qas`. Fix it."
            ) from None


def _is_article(values: dict[str, Any]) -> bool:
    paragraphs = values.get("paragraphs")
    return isinstance(paragraphs, list) and all(isinstance(item, dict) for item in paragraphs[:1])
