"""Finds the shapes by which an unread field may contradict how a row is read, such as one number for each reply.

`unread_fields` weighs these sightings over the whole file. It does not refuse a field beside scores that are read, a
flag beside a pair whose row also keeps its `generations`, or a list of short texts that has 8 or more distinct entries
in the file or the wrong length in over a tenth of the rows.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from itertools import chain
from math import copysign
from typing import Any, NamedTuple

from shardrun.trainer.data.chat.marked_parts import FLAGS
from shardrun.trainer.data.field_names import (
    flagged_split,
    is_bookkeeping,
    is_count,
    is_measure,
    picks_side,
    split_by_flag,
)
from shardrun.trainer.data.field_paths import Field, as_flag, as_number, leaves
from shardrun.trainer.data.fields import Assumption, is_harmless
from shardrun.trainer.data.readers.sources import split_kind
from shardrun.trainer.data.reply_columns import numbers_by_ending, numbers_by_word

_LONGEST_TAG = 24
_LONGEST_VERDICT = 40
# A number this large is a Unix time, and not a score or a weight.
_LEAST_TIME = 10**9
_MOST_SPLITS = 3
_NUMBERED_SPLITS = re.compile(r"(^|[._])(split|partition)")
_MENTION = re.compile(r"(?<![A-Za-z0-9.'])([A-Z]|[0-9])(?![A-Za-z0-9']|\.[0-9])")
_TURN_KEY = re.compile("(turn|message)(_(index|idx|id|number))?")
_SIDES = {"chosen": 0, "preferred": 0, "accepted": 0, "rejected": 1, "dispreferred": 1}
_PAIR = Assumption("order", 2, names=({"chosen", "a", "first", "left"}, {"rejected", "b", "second", "right"}))
# Beside one of these, an F is a grade, a choice or a sex, and no flag.
_OTHER_LETTERS = tuple("ABCDEMabcdem")


class Shape(Enum):
    """The shapes that a field can have, the strongest evidence first. Each value is its phrase in a message."""

    SPLITS = "holds the names of splits"
    NUMBERED_SPLITS = "may hold the numbers of splits"
    CONTRARY = "may favour the rejected reply"
    SIDE = "may say which side of the pair is better"
    TREE = "gives several replies the same parent"
    ON_EACH = "is a number or a flag on a {item}"
    PERMUTATION = "holds the number of each {item} once"
    LIST = "has a number or a flag for each {item}"
    COLUMNS = "hold a number for each {item}"
    INDEX = "looks like it points at a {item}"
    LEANING = "may say which reply is better"
    TAGS = "is a tag for each {item}"
    TEXTS = "has an entry for each {item}"
    VERDICT = "is a flag that differs between rows"
    RIVALS = "is a number that differs between the replies to one prompt"


class Sighting(NamedTuple):
    """One row's evidence on whether a field has a shape."""

    shape: Shape
    paths: tuple[str, ...]
    values: Sequence[Any] = ()
    """The field's values in this row. Empty if it does not have the shape here."""
    rules_out: bool = False
    """Whether the field holds a value that is impossible for that shape."""
    needs_flags: bool = False
    """Whether the sighting counts only if the field holds nothing but flags in the whole file."""


def _number_sightings(shape: Shape, items: Iterable[Iterable[Field]]) -> Iterator[Sighting]:
    """Yields a sighting for each path where any item has a number or a flag. An item that lacks it contributes None."""
    found: list[dict[str, list[float | None]]] = []
    for item in items:
        found.append({})
        for path, value in item:
            if (number := as_number(value)) is not None and number < _LEAST_TIME:
                found[-1].setdefault(path, []).append(number)
            elif value in _OTHER_LETTERS:
                yield Sighting(shape, (path,), rules_out=True)
    for path in dict.fromkeys(path for numbers in found for path in numbers):
        if not is_bookkeeping(path):
            yield Sighting(
                shape, (path,), [number for numbers in found for number in numbers.get(path, [None])]
            )


def _whole(value: Any) -> int | None:
    number = as_number(value)
    return int(number) if number is not None and number.is_integer() else None


def _text_sightings(path: str, entries: Sequence[Any], assumption: Assumption) -> Iterator[Sighting]:
    """Yields the sightings of a list of texts, each of which may rate the reply or turn at its position."""
    are_short = len(entries) > 1 and all(
        isinstance(each, str) and len(each) <= _LONGEST_TAG for each in entries
    )
    texts = [str(each)[:40] for each in entries]
    if assumption.about != "order":
        if are_short:
            yield Sighting(Shape.TAGS, (path,), texts)
    elif not assumption.stated:
        are_tags = are_short and not any(map(assumption.named, entries))
        yield Sighting(Shape.TEXTS, (path,), () if are_tags else texts)
        if are_tags:
            yield Sighting(Shape.TAGS, (path,), texts)


def _is_permutation(items: Sequence[Any]) -> bool:
    numbers = sorted(int(str(item)) for item in items if re.fullmatch("[0-9]{1,9}", str(item)))
    return len(numbers) == len(items) > 1 and _counts_up(numbers)


def _turn_number(item: dict[str, Any]) -> Any:
    """Returns the turn's number from an annotation such as `{"turn": 1, "bad": true}`, or else the object itself."""
    numbers = [value for path, value in leaves(item, "") if _TURN_KEY.fullmatch(path)]
    has_scores = sum(as_number(value) is not None for _, value in leaves(item, "")) > 1
    return numbers[0] if numbers and has_scores else item


def _counts_up(items: list[Any]) -> bool:
    return items[0] in (0, 1) and items == list(range(int(items[0]), int(items[0]) + len(items)))


def _list_sightings(path: str, items: list[Any], assumption: Assumption) -> Iterator[Sighting]:
    lined_up = assumption.lined_up(items)
    counts_up = assumption.about != "order" and len(items) > 2 and _counts_up(items)
    if lined_up is None or counts_up:
        yield from (
            Sighting(shape, (path,)) for shape in (Shape.PERMUTATION, Shape.LIST, Shape.TAGS, Shape.TEXTS)
        )
    else:
        concerned = [lined_up[place] for place in assumption.places if place in lined_up]
        numbers = list(_number_sightings(Shape.LIST, (leaves(item, path) for item in concerned)))
        yield from numbers
        if not is_bookkeeping(path):
            if not numbers or any(each.rules_out for each in numbers):
                yield from _text_sightings(path, concerned, assumption)
            if assumption.about == "order":
                yield Sighting(Shape.PERMUTATION, (path,), list(map(str, items)), not _is_permutation(items))
    if is_measure(path) and assumption.about == "order":
        return
    if lined_up is None and assumption.about != "tokens" and len(assumption.places) > 1:
        items = [_turn_number(item) if isinstance(item, dict) else item for item in items]
        are_indexes = all(type(item) is int and 0 <= item <= assumption.size for item in items)
        yield Sighting(Shape.INDEX, (path,), [tuple(items)] if are_indexes else (), not are_indexes)


def _reply_index(path: str, value: Any, assumption: Assumption) -> Sighting:
    """Checks whether a value picks one of several rival replies, by its number or by one of its names."""
    if (named := assumption.named(value)) is not None:
        return Sighting(Shape.INDEX, (path,), [named])
    if as_number(value) is None or is_measure(path) or is_count(path):
        return Sighting(Shape.INDEX, (path,))
    index = _whole(value)
    if index is None or not -1 <= index <= assumption.size:
        return Sighting(Shape.INDEX, (path,), rules_out=True)
    return Sighting(Shape.INDEX, (path,), [index])


def _turn_index(path: str, value: Any, assumption: Assumption) -> Sighting:
    """Checks whether a value is the number of a turn, and records whether that turn is a reply."""
    index = int(value) if isinstance(value, int | str) and re.fullmatch("[0-9]{1,9}", str(value)) else None
    if index is None or index > assumption.size:
        return Sighting(Shape.INDEX, (path,), rules_out=True)
    is_count = any(index == len(turns) for turns in assumption.lists)
    if is_count or len(assumption.places) < 2:
        return Sighting(Shape.INDEX, (path,))
    return Sighting(Shape.INDEX, (path,), [(index, index in assumption.places)])


def _leaning(path: str, value: Any, assumption: Assumption) -> Sighting:
    """Checks whether a value may favour a reply without naming it, as a margin or the text `B is better` does."""
    if (number := as_number(value)) is not None:
        # Beside a list, which is often sorted, only the sign of a margin counts. Columns seldom are sorted.
        is_margin = assumption.size == 2 and number
        values = [number] if assumption.in_columns else [copysign(1, number)] if is_margin else []
        return Sighting(Shape.LEANING, (path,), values)
    text = str(value)
    mentions = _MENTION.findall(text) if len(text) <= _LONGEST_VERDICT else []
    places = [int(each) - 1 if each.isdigit() else ord(each) - ord("A") for each in mentions]
    is_other = any(place >= assumption.size for place in places)
    return Sighting(Shape.LEANING, (path,), [text] if mentions else (), is_other)


def _tag_sightings(assumption: Assumption) -> Iterator[Sighting]:
    """Finds the short texts that a row's replies have under one key, such as `high` and `low`."""
    tags: dict[str, list[str]] = {}
    for path, value in chain(*assumption.item_fields):
        is_text = as_number(value) is None or value in ("F", "f")
        if is_text and len(str(value)) <= _LONGEST_TAG and not is_bookkeeping(path):
            tags.setdefault(path, []).append(str(value))
    for path, values in tags.items():
        if len(set(values)) > 1:
            yield Sighting(Shape.TAGS, (path,), values)


def _order_sightings(scalars: Sequence[Field], assumption: Assumption) -> Iterator[Sighting]:
    """Yields the sightings of the scalar fields in a row that has rival replies."""

    def place_of(word: str) -> int | None:
        return (assumption.named(word) or (None,))[0]

    own = [*scalars, *chain(*assumption.item_fields)] if assumption.in_columns else scalars
    families = list(numbers_by_word(own, assumption.size, place_of))
    named = [set(family) for family in families]
    families += [each for each in numbers_by_ending(own, assumption.size) if set(each) not in named]
    for family in families:
        yield Sighting(Shape.COLUMNS, tuple(family), list(family.values()))
    for path, value in scalars:
        if path in assumption.describing:
            continue
        yield _reply_index(path, value, assumption)
        if not (assumption.stated or is_bookkeeping(path) or is_count(path)):
            yield _leaning(path, value, assumption)
    if not (assumption.stated or assumption.in_columns):
        yield from _tag_sightings(assumption)


def _tree_sightings(assumption: Assumption) -> Iterator[Sighting]:
    """Finds replies that follow each other in a chat and name the same parent, so that they are rivals."""
    fields = dict(zip(assumption.places, assumption.item_fields, strict=False))
    for place, own in fields.items():
        for path, value in own:
            if "parent" in path and (path, value) in fields.get(place + 1, ()):
                yield Sighting(Shape.TREE, (path,), [value])


def _turn_sightings(scalars: Sequence[Field], assumption: Assumption) -> Iterator[Sighting]:
    """Yields the sightings of the scalar fields in a row that has a chat, or a prompt and its reply."""
    yield from _tree_sightings(assumption)
    for path, value in scalars:
        if is_harmless(path) or is_count(path):
            continue
        parent, _, key = path.rpartition(".")
        if parent and key.isdecimal() and int(key) in assumption.places and as_flag(value) is not None:
            yield Sighting(Shape.INDEX, (parent,), [(int(key),)])
        if "turn" in path or not is_measure(path):
            yield _turn_index(path, value, assumption)
        if not (assumption.stated or is_measure(path)):
            flag = as_flag(value)
            is_other = flag is None and (as_number(value) is not None or value in _OTHER_LETTERS)
            yield Sighting(Shape.VERDICT, (path,), () if flag is None else [flag], is_other)


def _split_sighting(path: str, value: Any, assumption: Assumption | None) -> Sighting | None:
    # Beside a reply, `is_valid` more likely rates the reply than marks the validation split.
    is_verdict = assumption is not None and assumption.about == "turns" and path.endswith("valid")
    if flagged_split(path) and not is_verdict and (flag := as_flag(value)) is not None:
        return Sighting(Shape.SPLITS, (path,), [split_by_flag(path, flag)])
    if _NUMBERED_SPLITS.search(path) and not is_count(path) and (number := _whole(value)) is not None:
        return Sighting(Shape.NUMBERED_SPLITS, (path,), [number], not 0 <= number <= _MOST_SPLITS)
    if not isinstance(value, str):
        return None
    kind = split_kind(value)
    return Sighting(Shape.SPLITS, (path,), [kind] if kind else ())


def row_numbers(unread: Sequence[Field]) -> dict[str, float]:
    """Returns the row's scalar numbers by path, except bookkeeping such as ids and times."""
    numbers = {path: as_number(value) for path, value in unread if not isinstance(value, list)}
    return {
        path: number for path, number in numbers.items() if number is not None and not is_bookkeeping(path)
    }


def pair_sightings(unread: Sequence[Field], rejected: Any) -> Iterator[Sighting]:
    """Finds the fields that may reverse a chosen/rejected pair. `rejected` is the cell of the rejected side."""
    found = []
    for path, value in unread:
        if not isinstance(value, list):
            if picks_side(path):
                found.append(_reply_index(path, value, _PAIR)._replace(shape=Shape.SIDE))
        elif len(value) != 2:
            found.append(Sighting(Shape.CONTRARY, (path,)))
        elif not (is_bookkeeping(path) or is_count(path)):
            first, second = map(as_number, value)
            if first is not None and second is not None and first != second:
                found.append(Sighting(Shape.CONTRARY, (path,), [first > second]))
    if not found:
        return
    # Where a row also keeps the replies from which its pair was made, such fields go by the order of those.
    reply = max((str(text) for _, text in list(leaves(rejected, ""))[-2:]), key=len, default="")
    if not any(text == reply for path, value in unread for _, text in leaves(value, path)):
        yield from found


def sightings(unread: Sequence[Field], assumption: Assumption | None) -> Iterator[Sighting]:
    """Tries each of a row's unread fields for each shape that could matter to the `assumption`."""
    scalars = [(path, value) for path, value in unread if not isinstance(value, list)]
    yield from filter(None, (_split_sighting(path, value, assumption) for path, value in scalars))
    for family in numbers_by_word(scalars, 2, _SIDES.get):
        chosen, rejected = family.values()
        if chosen != rejected:
            yield Sighting(Shape.CONTRARY, tuple(family), [chosen > rejected])
    if assumption is None:
        return
    if not assumption.in_columns:
        for sighting in _number_sightings(Shape.ON_EACH, assumption.item_fields):
            if not assumption.weighted or sighting.paths[0] in FLAGS:
                yield sighting
            elif not is_count(sighting.paths[0]):
                yield sighting._replace(needs_flags=True)
    for path, value in unread:
        if isinstance(value, list):
            yield from _list_sightings(path, value, assumption)
    if assumption.about == "order":
        yield from _order_sightings(scalars, assumption)
    elif assumption.about == "turns":
        yield from _turn_sightings(scalars, assumption)
