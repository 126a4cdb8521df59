"""Works out which of a row's replies are preferred: from their scores, from a winner, or else from their order."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from shardrun.trainer.config.job_values import listed
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.field_paths import as_number, item_values, member_holding, value_at
from shardrun.trainer.data.fields import Assumption
from shardrun.trainer.data.readers.rows import RowError, SetAside, column_key, listing, structured
from shardrun.trainer.data.row_encoder import Roles

_SCORE_LISTS = ("scores", "ratings", "rewards", "ranks", "ranking", "rankings")
_SCORE_KEYS = ("score", "overall_score", "rating", "reward", "rank")
_RANK = re.compile(r"(.*[._])?rank(s|ing|ings)?")
_NO_SCORE = ("n/a", "na", "nan", "none", "null", "#n/a")
_NO_WINNER = re.compile(r"(.*_)?(tie|tied|draw|equal|same|both|neither|none|n/a)(_.*)?|bothbad")
UNSCORED = "the replies have no scores"
NO_PREFERENCE = "no reply is preferred to another"


class Scores(NamedTuple):
    """The scores that a row gives its replies."""

    values: Sequence[float | None]
    """The score of each reply, or None if it has none. Higher is better."""
    paths: Sequence[str] = ()
    """The fields that they were read from. Empty if the row has nothing but its order to go by."""


def number_in(value: Any, what: str) -> float:
    """Reads a finite number, which a table holds as text. Raises `RowError`."""
    if (number := as_number(value)) is None:
        raise RowError(f"{what} should be a number such as 0.5, not {value!r:.40}. Fix it")
    return number


def _score(values: Sequence[Any], name: str) -> float | None:
    """Returns the mean of one reply's scores. It is negated for a rank, or if `name` starts with a minus."""
    path = name.removeprefix("-")
    numbers = [number_in(each, f"a reply's {path!r}") for each in values if column_key(each) not in _NO_SCORE]
    if not numbers:
        return None
    return -fmean(numbers) if name != path or _RANK.fullmatch(path) else fmean(numbers)


def _known_scores(row: Mapping[str, Any], replies: str) -> str | None:
    """Returns the path of the replies' scores, if they have a name such as `rating` whose direction is certain."""
    for key in _SCORE_KEYS:
        if any(item_values(row, f"{replies}.{key}") or ()):
            return f"{replies}.{key}"
    lists = [name for name in _SCORE_KEYS if isinstance(structured(row.get(name)), list)]
    return next((name for name in (*_SCORE_LISTS, *lists) if name in row), None)


@dataclass(frozen=True)
class Ranking:
    """Where a file says which replies are preferred."""

    replies: str | None = None
    """The column that lists the replies. Scores with a usual name are looked for in its items and beside it."""
    given: tuple[str, ...] = ()
    """The paths of `data.columns.score`: one for all the replies, or one for each."""
    found: str | None = None
    """The path at which the first rows have scores with a usual name. A later row without scores is set aside."""
    winner: str | None = None
    first_number: int = 0
    """The number by which the winner's column calls the first reply."""
    counts_back: bool = False
    """Whether that column counts from the last reply, so that its 1 or true is for the first of two."""

    @property
    def columns(self) -> Roles:
        scores = self.given or ((self.found,) if self.found else ())
        return {"winner": (self.winner,)} if self.winner else {"scores": scores} if scores else {}

    def scores(self, row: Mapping[str, Any], as_laid_out: Sequence[float], order: Assumption) -> Scores:
        """The replies' scores, or `as_laid_out` if the file has none. Raises `RowError` or `SetAside`."""
        if self.winner:
            best = [self._best(each, order) for each in listed(value_at(row, self.winner))]
            return Scores([float(place in best) for place in range(order.size)], [self.winner])
        if len(self.given) > 1:
            if len(self.given) != order.size:
                raise RowError(
                    f"data.columns.score names {len(self.given)} columns for {order.size} replies. "
                    "Name one for each, or one list"
                )
            paths = [name.removeprefix("-") for name in self.given]
            values = [[] if (value := value_at(row, path)) is None else [value] for path in paths]
            return Scores(list(map(_score, values, self.given)), paths)
        if self.given:
            return self._listed(row, self.given[0], order.size)
        if self.replies and (name := _known_scores(row, self.replies)):
            return self._listed(row, name, order.size)
        if self.found:
            raise SetAside(UNSCORED)
        return Scores(as_laid_out)

    def _listed(self, row: Mapping[str, Any], name: str, count: int) -> Scores:
        path = name.removeprefix("-")
        if self.replies and not member_holding(row, path):
            path = f"{self.replies}.{path}"
        values = item_values(row, path)
        if values is None and value_at(row, path) is not None:
            values = [[value_at(row, path)]]
        if not values or not any(values):
            raise SetAside(f"{UNSCORED} in {name.removeprefix('-')!r}")
        if len(values) != count:
            raise RowError(
                f"there are {count} replies and {len(values)} scores in {path!r}. Give one for each"
            )
        if all(value is True for each in values for value in each):  # Only marked replies have the flag.
            values = [each or [False] for each in values]
        return Scores([_score(each, name) for each in values], [path])

    def _best(self, value: Any, order: Assumption) -> int:
        if not self.counts_back and (named := order.named(value)) is not None:
            return named[0]
        number = as_number(value)
        word = column_key(str(value)[:40])
        if value is None or number == -1 or word in _NO_SCORE or _NO_WINNER.fullmatch(word):
            raise SetAside(NO_PREFERENCE)
        if number is None or number - self.first_number not in range(order.size):
            raise RowError(
                f"the winner in {self.winner!r} is {value!r:.40}, which is none of the {order.size} replies. Write "
                f"its number from {self.first_number}, its letter, or `tie`"
            )
        place = int(number) - self.first_number
        return order.size - 1 - place if self.counts_back else place


def find_ranking(columns: Columns, layout: Roles, count: int) -> Ranking:
    """Finds the ranking of a file whose rows have up to `count` replies. Raises `RowError`."""
    replies = layout["replies"][0] if len(layout.get("replies", ())) == 1 else None
    given, winners = columns.given.get("score", ()), columns.given.get("winner", ())
    if (given and winners) or len(winners) > 1:
        raise RowError(f"the job ranks the replies by each of {listing([*given, *winners])}. Keep one")
    paths = [name.removeprefix("-") for name in (*given, *winners)]
    is_present = any(member_holding(row, path) for row in columns.rows for path in paths)
    if "replies" not in layout and not is_present:
        return Ranking()  # The role is for another of the job's files, or else it is refused as idle.
    if winners:
        numbers = {as_number(each) for row in columns.rows for each in listed(value_at(row, paths[0]))}
        first_number = int(0 not in numbers and count in numbers)
        return Ranking(winner=paths[0], first_number=first_number, counts_back=winners[0] != paths[0])
    known = (_known_scores(row, replies) for row in columns.rows) if replies else ()
    return Ranking(replies, given, next(filter(None, known), None))
