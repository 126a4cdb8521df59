"""Refuses a file in which a field that is not read could overturn how its rows are read.

Where a row does not say, a reader has to assume something: that a list of replies starts with the best, or that
every reply of a chat is to be trained. It states that as a `fields.Assumption`. This module looks at the shape of
each unread field beside it: a number or a flag on each item, a list as long as the items, an index into them, a
flag on the whole row, or the names of splits. A field is judged over the whole file, since one that is the same
everywhere singles nothing out, and one that has the shape in a few rows has it by chance.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.data.field_paths import Field, as_flag, as_number, is_within, leaves, members
from shardrun.trainer.data.fields import MOST_FIELDS, Assumption, RowFields, is_harmless
from shardrun.trainer.data.readers.rows import structured
from shardrun.trainer.data.readers.sources import split_kind

_KEPT_VALUES = 8
_ROW_NUMBERS = ("id", "idx", "index")
# The number or letter by which columns tell their replies apart, as in `score_0`, or any key of an object.
_SUFFIX = re.compile(r"(?<=\D)\d$|(?<=_)[a-z]$|(?<=\.)[^.]+$")


class Shape(Enum):
    """The ways in which a field can bear on a reading, the most telling first. Each value is said of the field."""

    SPLITS = "holds the names of splits"
    ON_EACH = "is a number or a flag on a {item}"
    LIST = "has a number or a flag for each {item}"
    COLUMNS = "are numbers, one for each {item}"
    INDEX = "looks like it points at a {item}"
    TEXTS = "has an entry for each {item}"
    VERDICT = "is a flag that differs between rows"


class _Sighting(NamedTuple):
    """One row's part in whether a field has a shape."""

    shape: Shape
    paths: tuple[str, ...]
    values: Sequence[Any] = ()
    """What it holds in that shape. Empty if it does not have the shape in this row."""
    rules_out: bool = False
    """Whether it holds what no field of that shape could."""


@dataclass
class _Evidence:
    """What all rows so far say on whether a field has a shape."""

    assumption: Assumption | None = None
    """That of the first row in which it has the shape."""
    origin: str = ""
    fits: int = 0
    misfits: int = 0
    ruled_out: bool = False
    values: dict[Any, None] = field(default_factory=dict)
    """The first few distinct ones, in order."""

    @property
    def are_flags(self) -> bool:
        return all(value is None or as_flag(value) is not None for value in self.values)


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
        if not _is_bookkeeping(path.partition(".")[2] or path):
            yield path, [number for numbers in found for number in numbers.get(path, [None])]


def _whole(value: Any) -> int | None:
    number = as_number(value)
    return int(number) if number is not None and number.is_integer() else None


def _list_sightings(path: str, items: list[Any], assumption: Assumption) -> Iterator[_Sighting]:
    lined_up = assumption.lined_up(items)
    counts_up = assumption.about != "order" and len(items) > 2 and items == list(range(len(items)))
    if lined_up is None or counts_up:
        yield _Sighting(Shape.LIST, (path,))
        yield _Sighting(Shape.TEXTS, (path,))
    else:
        concerned = [lined_up[place] for place in assumption.places if place in lined_up]
        numbers = list(_numbers_by_path(leaves(item, path) for item in concerned))
        yield from (_Sighting(Shape.LIST, (own,), values) for own, values in numbers)
        if (
            not numbers
            and assumption.about == "order"
            and not assumption.stated
            and not _is_bookkeeping(path)
        ):
            yield _Sighting(Shape.TEXTS, (path,), [str(item)[:40] for item in items])
    if lined_up is None and assumption.about != "tokens" and len(assumption.places) > 1:
        are_indexes = all(type(item) is int and 0 <= item <= assumption.size for item in items)
        yield _Sighting(Shape.INDEX, (path,), [tuple(items)] if are_indexes else (), not are_indexes)


def _reply_index(path: str, value: Any, assumption: Assumption) -> _Sighting:
    """Whether a value picks one of several rival replies, by its number or by something that it is called."""
    if (named := assumption.named(value)) is not None:
        return _Sighting(Shape.INDEX, (path,), [named])
    if as_number(value) is None:
        return _Sighting(Shape.INDEX, (path,))
    index = _whole(value)
    if index is None or not -1 <= index <= assumption.size:
        return _Sighting(Shape.INDEX, (path,), rules_out=True)
    return _Sighting(Shape.INDEX, (path,), [index])


def _turn_index(path: str, value: Any, assumption: Assumption) -> _Sighting:
    """Whether a value is the number of a turn. Each is kept with whether that turn is a reply."""
    index = int(value) if isinstance(value, int | str) and re.fullmatch("[0-9]{1,9}", str(value)) else None
    if index is None or index > assumption.size:
        return _Sighting(Shape.INDEX, (path,), rules_out=True)
    is_count = any(index == len(turns) for turns in assumption.lists)
    if is_count or len(assumption.places) < 2:
        return _Sighting(Shape.INDEX, (path,))
    return _Sighting(Shape.INDEX, (path,), [(index, index in assumption.places)])


def _column_sightings(scalars: Sequence[Field], count: int) -> Iterator[_Sighting]:
    """Finds numbers whose paths differ only in their endings, and of which there is one for each reply."""
    families: dict[str, dict[str, float]] = {}
    for path, value in scalars:
        if (number := as_number(value)) is not None and (stem := _SUFFIX.sub("", path)) != path:
            families.setdefault(stem, {})[path] = number
    for family in families.values():
        if len(family) == count and not any(map(_is_bookkeeping, family)):
            yield _Sighting(Shape.COLUMNS, tuple(family), list(family.values()))


def _sightings(unread: Sequence[Field], assumption: Assumption | None) -> Iterator[_Sighting]:
    scalars = [(path, value) for path, value in unread if not isinstance(value, list)]
    for path, value in scalars:
        if isinstance(value, str):
            kind = split_kind(value)
            yield _Sighting(Shape.SPLITS, (path,), [kind] if kind else ())
    if assumption is None:
        return
    for path, values in _numbers_by_path(assumption.item_fields):
        yield _Sighting(Shape.ON_EACH, (path,), values)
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
                yield _Sighting(Shape.VERDICT, (path,), () if flag is None else [flag], is_amount)
    if assumption.about == "order":
        yield from _column_sightings(scalars, assumption.size)


def _is_telling_index(path: str, evidence: _Evidence, assumption: Assumption) -> bool:
    values = list(evidence.values)
    if not all(isinstance(value, int) for value in values) and assumption.about == "order":
        return values != [(0,)]
    if assumption.about == "turns":
        turns = [value for value in values if isinstance(value[-1], bool)]
        # A count or a grade is as often the number of a reply as of another turn. A constant 0 or 1 is a flag.
        is_flag = len(turns) == 1 and turns[0][0] < 2
        return len({is_reply for _, is_reply in turns}) < 2 and not is_flag
    if is_harmless(path):
        numbers_rows = values == list(range(values[0], values[0] + evidence.fits))
        if numbers_rows and (evidence.fits > 2 or path in _ROW_NUMBERS):
            return False
        if path.endswith("version"):
            return False
    return len(values) > 1 or (values != [0] and not assumption.stated)


def _quoted(paths: Sequence[str]) -> str:
    return ", ".join(map(repr, paths))


def _remedy(shape: Shape, paths: Sequence[str], evidence: _Evidence) -> str:
    """What would go wrong if the field matters, and how to have it read."""
    path = paths[0] if len(paths) == 1 else f"[{','.join(paths)}]"
    if shape is Shape.SPLITS or evidence.assumption is None:
        return f"rows of every split would be mixed. To divide the file by it, set data.columns.split={path}"
    if evidence.assumption.about == "order":
        risk = "the replies' order may not be their rank."
        if shape is Shape.INDEX:
            return f"{risk} If it names the best reply, counting from 0, set data.columns.winner={path}"
        if shape is Shape.TEXTS:
            return f"{risk} If it judges them, write it as numbers, in a list named `scores`"
        advice = f"{risk} If it scores them, set data.columns.score={path} (with a minus before a name whose lowest"
        advice += " value is the best)"
        if evidence.are_flags and shape is not Shape.COLUMNS:
            return (
                f"{advice}. If they are the steps of one answer, no objective learns from such stepwise data"
            )
        return advice
    risk = "text that it marks as bad would be trained."
    if shape is not Shape.INDEX and evidence.are_flags:
        advice = f"{risk} To train only where it is true or 1, set data.columns.mask={path}"
        return f"{advice} (with a minus before the name for the reverse)"
    marked = "its label -100" if evidence.assumption.about == "tokens" else "its message `weight: 0`"
    return f"{risk} To leave some out, give {marked}, and ignore this field"


class UnreadFields:
    """Collects the evidence on one source's unread fields. `ignored` is `data.ignore`, normalized."""

    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._evidence: dict[tuple[Shape, tuple[str, ...]], _Evidence] = {}
        self._rows_without_verdict = 0
        self._rows_with_items = 0

    def add(self, row: Mapping[str, Any], fields: RowFields, origin: str) -> None:
        """Looks at one row, of which `fields` tells what was read and what was assumed."""
        assumption = fields.assumption
        if assumption:
            self._rows_without_verdict += assumption.about == "turns" and not assumption.stated
            self._rows_with_items += bool(assumption.item_fields)
        names = [name for name, used in fields.columns.items() if not used and name in row]
        unread = [member for name in names for member in members(structured(row[name]), name)]
        for sighting in _sightings(unread, assumption):
            key = sighting.shape, sighting.paths
            if key not in self._evidence and len(self._evidence) >= len(Shape) * MOST_FIELDS:
                continue
            evidence = self._evidence.setdefault(key, _Evidence())
            evidence.ruled_out |= sighting.rules_out
            if not sighting.values:
                evidence.misfits += 1
                continue
            if not evidence.fits:
                evidence.assumption, evidence.origin = assumption, origin
            evidence.fits += 1
            if len(evidence.values) < _KEPT_VALUES:
                evidence.values.update(dict.fromkeys(sighting.values))

    def _could_overturn(self, shape: Shape, paths: Sequence[str], evidence: _Evidence) -> bool:
        if evidence.ruled_out or evidence.fits <= evidence.misfits or is_within(paths[0], self._ignored):
            return False
        if shape is Shape.INDEX and evidence.assumption:
            return _is_telling_index(paths[0], evidence, evidence.assumption)
        # A mark that only some rows have singles them out, even if its value is always the same.
        rows = {Shape.VERDICT: self._rows_without_verdict, Shape.ON_EACH: self._rows_with_items}
        return len(evidence.values) > 1 or (evidence.are_flags and evidence.fits < rows.get(shape, 0))

    def check(self, settled: Collection[str]) -> None:
        """Raises `UserError` if a field could overturn the reading. `settled` are the paths that roles name."""
        found = [
            (shape, paths, evidence)
            for (shape, paths), evidence in self._evidence.items()
            if self._could_overturn(shape, paths, evidence) and paths[0] not in settled
        ]
        if not found:
            return
        shape, paths, evidence = min(found, key=lambda each: list(Shape).index(each[0]))
        alike = [each for other, each, _ in found if (other is Shape.SPLITS) == (shape is Shape.SPLITS)]
        every = list(dict.fromkeys(path for each in alike for path in each))
        others = [path for path in every if path not in paths]
        item = {"order": "reply", "turns": "turn", "tokens": "token"}
        said = shape.value.format(item=item[evidence.assumption.about] if evidence.assumption else "")
        raise UserError(
            f"{evidence.origin}: {_quoted(paths)} {said} and {'are' if len(paths) > 1 else 'is'} not read, so "
            f"{_remedy(shape, paths, evidence)}. "
            + (f"The same doubt holds for {_quoted(others)}. " if others else "")
            + f"If {'they do' if len(every) > 1 else 'it does'} not matter, "
            f"set data.ignore=[{','.join([*self._ignored, *every])}]."
        )
