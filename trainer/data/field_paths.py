"""Names the fields of a row, however deep they lie, and reads the numbers and flags in them.

A field's path is its normalized keys joined by dots. Lists add nothing to it: in `{"answers": [{"Votes": 3}]}`
the number has the path `answers.votes`. `data.ignore` and the roles `score`, `winner`, `split` and `mask` take paths.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from shardrun.trainer.data.readers.chat_keys import is_chat
from shardrun.trainer.data.readers.rows import column_key, is_filled, structured

Field = tuple[str, Any]
"""A path and the value there."""

_YES = (
    "true t yes y good better correct right pass passed chosen accepted preferred desirable keep up "
    "thumbs_up best winner ok like positive ja oui sí sì да 是 はい 👍"
)
_NO = (
    "false f no n bad worse incorrect wrong fail failed rejected non_preferred undesirable drop down "
    "thumbs_down worst loser dislike negative nein non нет 否 いいえ 👎"
)
_WORDS = dict.fromkeys(_YES.split(), 1.0) | dict.fromkeys(_NO.split(), 0.0)
_LONGEST_NUMBER = 32
_OUT_OF = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?/ ?(5|10|100)")
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
"""A number whose comma may mark decimals or thousands."""
# A space alone may stand between thousands, and beside a point a comma may too, so such lists need brackets.
_JOINED_NUMBERS = re.compile(r"\[[-+0-9.e\s,]+\]|[-0-9.]+( ?[;|] ?[-0-9.]+)+|[0-9]([, ] ?[0-9])+")
_TOOL_COLUMNS = ("tools", "functions")


def as_number(value: Any) -> float | None:
    """Reads a number or a yes/no flag, however a file spells it, with 1 for yes and 0 for no. Otherwise None."""
    if isinstance(value, str) and (len(value) > _LONGEST_NUMBER or MAYBE_THOUSANDS.fullmatch(value.strip())):
        return None
    if isinstance(value, str) and (grade := _OUT_OF.fullmatch(value.strip())):
        return float(grade[1]) / float(grade[2])
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return _WORDS.get(column_key(value)) if isinstance(value, str) else None
    return number if math.isfinite(number) else None


def as_flag(value: Any) -> bool | None:
    """Reads a yes or a no, which may also be written as 1, and as 0 or -1. Returns None for any other value."""
    number = as_number(value)
    return number == 1 if number in (1, 0, -1) else None


def parsed(value: Any) -> Any:
    """Like `structured`, and also reads a list of numbers that is written as `[0 1]`, `0;1` or `0,0,1`."""
    value = structured(value)
    if not isinstance(value, str) or not _JOINED_NUMBERS.fullmatch(value) or as_number(value) is not None:
        return value
    items = re.findall(r"[^\s,;|\[\]]+", value)
    is_list = len(items) > 1 and not MAYBE_THOUSANDS.fullmatch(value) and None not in map(as_number, items)
    return items if is_list else value


def _joined(path: str, key: Any) -> str:
    return f"{path}.{column_key(key)}" if path else column_key(key)


def members(value: Any, path: str) -> Iterator[Field]:
    """Yields the non-empty values in a cell with their paths. It descends into objects, but not into lists."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from members(inner, _joined(path, key))
    elif is_filled(value):
        yield path, value


def leaves(value: Any, path: str) -> Iterator[Field]:
    """Yields the non-empty scalar values in a cell with their paths. It descends into both objects and lists."""
    for inner_path, inner in members(value, path):
        if isinstance(inner, list):
            for item in inner:
                yield from leaves(item, inner_path)
        else:
            yield inner_path, inner


def is_within(path: str, names: Collection[str]) -> bool:
    """Whether a path is one of the named ones, or lies inside one."""
    return any(path == name or path.startswith(f"{name}.") for name in names)


def member_holding(row: Mapping[str, Any], path: str) -> Field | None:
    """Returns the field at `path` or, if the path leads into a list, that whole list. None if there is neither."""
    for name, value in row.items():
        if is_within(path, [name]):
            for found in members(parsed(value), name):
                if found[0] == path or (isinstance(found[1], list) and is_within(path, [found[0]])):
                    return found
    return None


def value_at(row: Mapping[str, Any], path: str) -> Any:
    found = member_holding(row, path)
    return found[1] if found and found[0] == path else None


def item_values(row: Mapping[str, Any], path: str) -> list[list[Any]] | None:
    """If `path` names a list or leads into one, returns the values at that path for each item. Otherwise None."""
    list_path, items = member_holding(row, path) or ("", None)
    if not isinstance(items, list):
        return None
    return [[value for own, value in leaves(item, list_path) if own == path] for item in items]


def _is_hollow(value: Any) -> bool:
    """Whether a list or an object has nothing left in it."""
    return isinstance(value, list | dict) and next(leaves(value, ""), None) is None


def _without(value: Any, path: str, names: Collection[str], dropped: set[str]) -> Any:
    if isinstance(value, list):
        return [_without(item, path, names, dropped) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, inner in value.items():
        if (own := _joined(path, key)) in names:
            dropped.add(own)
        elif not any(name.startswith(f"{own}.") for name in names):
            kept[key] = inner
        elif not _is_hollow(rest := _without(inner, own, names, dropped)):
            kept[key] = rest
    return kept


def without_fields(row: dict[str, Any], names: Collection[str]) -> tuple[dict[str, Any], set[str]]:
    """Returns the row without the named fields, and the names that were found in it.

    A key of a message or of a reply may be named without its column, unless a column has the same name.
    """
    if not names:
        return row, set()
    kept, found = {}, {name for name in names if name in row}
    for column, written in row.items():
        if column in names:
            continue
        value = structured(written)
        paths = {name: name for name in names if name.startswith(f"{column}.")}
        if is_chat(value) or (isinstance(written, list) and column not in _TOOL_COLUMNS):
            paths |= {f"{column}.{name}": name for name in names if name not in row}
        dropped: set[str] = set()
        value = _without(value, column, paths, dropped) if paths else value
        if not (dropped and _is_hollow(value)):
            kept[column] = value if dropped else written
        found.update(paths[path] for path in dropped)
    return kept, found
