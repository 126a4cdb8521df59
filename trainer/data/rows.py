"""What a reader gives, and how one row is refused or set aside."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_NESTING = 100
# Python's parser needs hundreds of bytes for each item of a list.
_LONGEST_PRINTED = 2**20
TOO_LARGE = (
    f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
    "Look for a quote or bracket that is never closed, or split the row"
)


class Row(NamedTuple):
    values: dict[str, Any]
    number: int
    """From 1, as an editor or a spreadsheet shows it."""
    unit: Literal["line", "row"]


@dataclass(frozen=True)
class Reading:
    """What a reader needs to know of the task."""

    known_columns: frozenset[str] = frozenset()
    """Tells a table's header from a title above it."""
    plain_text: Literal["passages", "table", "conll"] = "table"
    """What a `.txt` file holds."""
    passage_characters: int = 24_576
    notify: Callable[[str], None] = lambda notice: None


class RowError(Exception):
    """The row cannot be used. Whoever knows the file and the row's number adds them."""


class SetAside(Exception):
    """The row is valid but has nothing to learn from. The message says why, such as `the text is empty`."""


class WrittenNumber(float):
    """A number that remembers its spelling, so that `1.10` is not trained as `1.1`."""

    text: str


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """`Input IDs ` and `input_ids` are one name."""
    return "_".join(name.replace("\ufeff", "").replace("-", " ").casefold().split())


def keyed(values: Mapping[str, Any]) -> dict[str, Any]:
    """The row under normalized names. A name that is already normal wins over its look-alikes."""
    row = {column_key(name): value for name, value in values.items()}
    if len(row) < len(values):
        row |= {name: value for name, value in values.items() if name in row}
    return row


def cell(row: Mapping[str, Any], column: str) -> Any:
    if column not in row:
        raise RowError(
            f"the column {column!r} is missing; the row has {listing(row)}. Add it, or remove the row"
        )
    return row[column]


def listing(names: Iterable[Any], most: int = 12) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "") or "nothing"


def as_text(value: Any, what: str) -> str:
    """Text as it was typed. Only an absent value is empty: `NA`, `0` and `false` are text."""
    if isinstance(value, str):
        return value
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


def joined_text(row: Mapping[str, Any], columns: Iterable[str], separator: str = "\n\n") -> str:
    """The columns' text, one after the other. A list of sentences is one text."""
    parts = []
    for column in columns:
        value = cell(row, column)
        if isinstance(value, list):
            value = " ".join(as_text(item, f"an item of {column!r}").strip() for item in value)
        parts.append(as_text(value, repr(column)))
    return separator.join(part for part in parts if part.strip())


def structured(value: Any) -> Any:
    """A list or object that a table's cell holds as JSON or as Python prints it. Other values pass."""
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
