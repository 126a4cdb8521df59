"""The shapes in which an unread field of one row may bear on what a reader assumes of that row."""

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

from shardrun.trainer.data.field_paths import Field, as_flag, as_number, leaves
from shardrun.trainer.data.fields import Assumption, is_harmless
from shardrun.trainer.data.readers.sources import split_kind

_LONGEST_TAG = 24
# The number or letter by which columns tell their replies apart, as in `score_0`, or any key of an object.
_SUFFIX = re.compile(r"(?<=\D)\d$|(?<=_)[a-z]$|(?<=\.)[^.]+$")


class Shape(Enum):
    """The ways in which a field can bear on a reading, the most telling first. Each value is said of the field."""

    SPLITS = "holds the names of splits"
    ON_EACH = "is a number or a flag on a {item}"
    LIST = "has a number or a flag for each {item}"
    COLUMNS = "hold a number for each {item}"
    INDEX = "looks like it points at a {item}"
    TEXTS = "has an entry for each {item}"
    VERDICT = "is a flag that differs between rows"
    RIVALS = "is a number that differs between the replies to one prompt"


class Sighting(NamedTuple):
    """One row's part in whether a field has a shape."""

    shape: Shape
    paths: tuple[str, ...]
    values: Sequence[Any] = ()
    """What it holds in that shape. Empty if it does not have the shape in this row."""
    rules_out: bool = False
    """Whether it holds what no field of that shape could."""


def _is_bookkeeping(path: str) -> bool:
    """Whether a key on a message or a reply is an id, a time or the like. What lies under `metadata` may matter."""
    return any(is_harmless(key) for key in path.split(".") if not key.startswith("meta"))


def _numbers_by_path(items: Iterable[Iterable[Field]]) -> Iterator[tuple[str, list[float | None]]]:
    """For each path at which any item has a number or a flag: those of all the items, with None where one lacks it."""
    found: list[dict[str, list[float | None]]] = []
    for item in items:
        found.append({})
        for path, value in item:
            if (number := as_number(value)) is not None:
                found[-1].setdefault(path, []).append(number)
    for path in dict.fromkeys(path for numbers in found for path in numbers):
        if not _is_bookkeeping(path):
            yield path, [number for numbers in found for number in numbers.get(path, [None])]


def _whole(value: Any) -> int | None:
    number = as_number(value)
    return int(number) if number is not None and number.is_integer() else None


def _may_be_tags(entries: Sequence[Any], assumption: Assumption) -> bool:
    """Whether the entries of a list without numbers may judge the items that they stand for."""
    if assumption.about == "order":
        return not assumption.stated
    return len(entries) > 1 and all(isinstance(each, str) and len(each) <= _LONGEST_TAG for each in entries)


def _list_sightings(path: str, items: list[Any], assumption: Assumption) -> Iterator[Sighting]:
    lined_up = assumption.lined_up(items)
    counts_up = assumption.about != "order" and len(items) > 2 and items == list(range(len(items)))
    if lined_up is None or counts_up:
        yield Sighting(Shape.LIST, (path,))
        yield Sighting(Shape.TEXTS, (path,))
    else:
        concerned = [lined_up[place] for place in assumption.places if place in lined_up]
        numbers = list(_numbers_by_path(leaves(item, path) for item in concerned))
        yield from (Sighting(Shape.LIST, (own,), values) for own, values in numbers)
        if not numbers and not _is_bookkeeping(path) and _may_be_tags(concerned, assumption):
            yield Sighting(Shape.TEXTS, (path,), [str(item)[:40] for item in concerned])
    if lined_up is None and assumption.about != "tokens" and len(assumption.places) > 1:
        are_indexes = all(type(item) is int and 0 <= item <= assumption.size for item in items)
        yield Sighting(Shape.INDEX, (path,), [tuple(items)] if are_indexes else (), not are_indexes)


def _reply_index(path: str, value: Any, assumption: Assumption) -> Sighting:
    """Whether a value picks one of several rival replies, by its number or by something that it is called."""
    if (named := assumption.named(value)) is not None:
        return Sighting(Shape.INDEX, (path,), [named])
    if as_number(value) is None:
        return Sighting(Shape.INDEX, (path,))
    index = _whole(value)
    if index is None or not -1 <= index <= assumption.size:
        return Sighting(Shape.INDEX, (path,), rules_out=True)
    return Sighting(Shape.INDEX, (path,), [index])


def _turn_index(path: str, value: Any, assumption: Assumption) -> Sighting:
    """Whether a value is the number of a turn. Each is kept with whether that turn is a reply."""
    index = int(value) if isinstance(value, int | str) and re.fullmatch("[0-9]{1,9}", str(value)) else None
    if index is None or index > assumption.size:
        return Sighting(Shape.INDEX, (path,), rules_out=True)
    is_count = any(index == len(turns) for turns in assumption.lists)
    if is_count or len(assumption.places) < 2:
        return Sighting(Shape.INDEX, (path,))
    return Sighting(Shape.INDEX, (path,), [(index, index in assumption.places)])


def _column_sightings(scalars: Sequence[Field], count: int) -> Iterator[Sighting]:
    """Finds numbers whose paths differ only in their endings, and of which there is one for each reply."""
    families: dict[str, dict[str, float]] = {}
    for path, value in scalars:
        if (number := as_number(value)) is not None and (stem := _SUFFIX.sub("", path)) != path:
            families.setdefault(stem, {})[path] = number
    for family in families.values():
        if len(family) == count and not any(map(_is_bookkeeping, family)):
            yield Sighting(Shape.COLUMNS, tuple(family), list(family.values()))


def row_numbers(unread: Sequence[Field]) -> dict[str, float]:
    """The numbers that a row has once, other than its ids and times."""
    numbers = {path: as_number(value) for path, value in unread if not isinstance(value, list)}
    return {
        path: number for path, number in numbers.items() if number is not None and not _is_bookkeeping(path)
    }


def sightings(unread: Sequence[Field], assumption: Assumption | None) -> Iterator[Sighting]:
    """Tries each of a row's unread fields for each shape that could matter to the `assumption`."""
    scalars = [(path, value) for path, value in unread if not isinstance(value, list)]
    for path, value in scalars:
        if isinstance(value, str):
            kind = split_kind(value)
            yield Sighting(Shape.SPLITS, (path,), [kind] if kind else ())
    if assumption is None:
        return
    for path, values in _numbers_by_path(assumption.item_fields):
        yield Sighting(Shape.ON_EACH, (path,), values)
    for path, value in unread:
        if isinstance(value, list):
            yield from _list_sightings(path, value, assumption)
        elif assumption.about == "order":
            yield _reply_index(path, value, assumption)
        elif assumption.about == "turns" and not is_harmless(path):
            yield _turn_index(path, value, assumption)
            if not assumption.stated:
                flag = as_flag(value)
                is_amount = flag is None and as_number(value) is not None
                yield Sighting(Shape.VERDICT, (path,), () if flag is None else [flag], is_amount)
    if assumption.about == "order":
        yield from _column_sightings(scalars, assumption.size)
