"""The row that every reader yields, the errors for one row, and helpers that read its cells."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from shardrun.trainer.util.yaml_text import WrittenNumber

MAX_ROW_CHARACTERS = 64 * 2**20
# Python's parser needs hundreds of bytes for each item of a list.
_LONGEST_PRINTED = 2**20
_SURROGATE = re.compile("[\ud800-\udfff]")
TOO_LARGE = (
    f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
    "Look for a quote or bracket that is never closed, or split the row"
)


PlainText = Literal["passages", "table", "conll"]
"""What a `.txt` file may hold."""


class Row(NamedTuple):
    """One record of a file, with its place there."""

    values: dict[str, Any]
    number: int
    """Its line or row number, from 1, as an editor or a spreadsheet shows it."""
    unit: Literal["line", "row"]


@dataclass(frozen=True)
class Reading:
    """The options that a task gives the readers."""

    known_columns: frozenset[str] = frozenset()
    """The column names that the task looks for, which tell a table's header from a title above it."""
    plain_text: PlainText = "table"
    """What a `.txt` file holds."""
    passage_characters: int = 24_576
    """The most characters in one passage of a plain text file, trailing spaces aside."""
    header: bool | None = None
    """Whether a table has a header. None expects one, and checks that it does not look like data."""
    positions: frozenset[int] = frozenset()
    """The columns that the job picks by number. A table gives them that number as their name."""
    notify: Callable[[str], None] = lambda notice: None
    """Is called with each notice for the user."""


class RowError(Exception):
    """The row is invalid. The caller that knows the file and the row's number adds them to the message."""


class SetAside(Exception):
    """The row is valid but has nothing to learn from. The message says why, such as `the text is empty`."""


@lru_cache(maxsize=4096)
def column_key(name: Hashable) -> str:
    """Normalizes a column's name, so that `Input IDs ` and `input_ids` are the same."""
    return "_".join(str(name).replace("\ufeff", "").replace("-", " ").casefold().split())


def keyed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Normalizes a row's column names. If two names collide, the one that was already in normal form wins."""
    row = {column_key(name): value for name, value in values.items()}
    if len(row) < len(values):
        row |= {name: value for name, value in values.items() if name in row}
    return row


def is_filled(value: Any) -> bool:
    """Whether a field holds a value. Blank text, empty lists, None and NaN do not, but `0` and `false` do."""
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return bool(value) if isinstance(value, list | dict) else value is not None and value == value


def cell(row: Mapping[str, Any], column: str) -> Any:
    if column not in row:
        raise RowError(
            f"the column {column!r} is missing; the row has {listing(row)}. Add it, or remove the row"
        )
    return row[column]


def listing(names: Iterable[Any], most: int = 12) -> str:
    """Quotes up to `most` names for a message."""
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "") or "nothing"


def check_characters(text: str, what: str) -> str:
    """Returns the text. Raises `RowError` if it has a lone surrogate, which no tokenizer takes."""
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise RowError(f"{what} has half of a character, {half[0]!r}, as a cut emoji leaves. Remove it")
    return text


def as_text(value: Any, what: str) -> str:
    """Returns a cell's text as it was typed. Only a missing value is empty: `NA`, `0` and `false` are text.

    A list, an object or bytes raises a `RowError` that calls the value `what`.
    """
    if isinstance(value, str):
        return check_characters(value, what)
    if value is None or value != value:
        return ""
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, list | dict | bytes):
        kind = {list: "a list", dict: "an object", bytes: "binary data"}[type(value)]
        raise RowError(f"{what} holds {kind} where text is expected. Give text, or set data.columns")
    return str(value)


def json_text(value: Any) -> str:
    """Writes a list or an object as the JSON that is trained on."""
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def joined_text(row: Mapping[str, Any], columns: Iterable[str]) -> str:
    """Joins the columns' non-empty texts. A cell that holds a list of sentences counts as one text."""
    parts = []
    for column in columns:
        value = cell(row, column)
        if isinstance(value, list):
            value = " ".join(as_text(item, f"an item of {column!r}").strip() for item in value)
        parts.append(as_text(value, repr(column)))
    return "\n\n".join(part for part in parts if part.strip())


def structured(value: Any) -> Any:
    """Parses a cell that holds a list or object as JSON or as a Python literal. Returns other values unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        if len(value) > _LONGEST_PRINTED or not re.match(r"[\[{\s]+['\"]", value):
            return value
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return value
    # NumPy prints lists without commas, which Python would read as one long string.
    if isinstance(parsed, list) and len(parsed) == 1 and "' '" in value:
        return value
    return parsed if isinstance(parsed, list | dict) else value
