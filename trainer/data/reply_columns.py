"""Finds a row's fields that come as a set, with one for each of its rival replies, such as `score_a` and `score_b`."""

import re
from collections.abc import Callable, Iterator, Sequence

from shardrun.trainer.data.field_names import WORD, is_bookkeeping
from shardrun.trainer.data.field_paths import Field, as_number

# The number or letter by which columns tell their replies apart, as in `score_0`, or any key of an object.
_ENDING = re.compile(r"(?<=\D)\d$|(?<=_)[a-z]$|(?<=\.)[^.]+$")


def numbers_by_word(
    scalars: Sequence[Field], count: int, place_of: Callable[[str], int | None]
) -> Iterator[dict[str, float]]:
    """Yields the sets of numbers whose paths differ in one word that names a reply, each in the replies' order."""
    families: dict[tuple[str, str], dict[int, tuple[str, float]]] = {}
    for path, value in scalars:
        if (number := as_number(value)) is None:
            continue
        for word in WORD.finditer(path):
            if (place := place_of(word[0])) is not None:
                families.setdefault((path[: word.start()], path[word.end() :]), {})[place] = path, number
    for (before, after), family in families.items():
        if len(family) == count and not is_bookkeeping(f"{before}{after}".strip("._")):
            yield dict(family[place] for place in sorted(family))


def numbers_by_ending(scalars: Sequence[Field], count: int) -> Iterator[dict[str, float]]:
    """Yields the sets of `count` numbers whose paths differ only in their endings, each in the row's order."""
    families: dict[str, dict[str, float]] = {}
    for path, value in scalars:
        if (number := as_number(value)) is not None and (stem := _ENDING.sub("", path)) != path:
            families.setdefault(stem, {})[path] = number
    for family in families.values():
        if len(family) == count and not any(map(is_bookkeeping, family)):
            yield family
