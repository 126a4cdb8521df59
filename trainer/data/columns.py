"""Finds which columns of a file play which role, such as prompt or label: from the job, or else by their names."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardrun.trainer.config.data import Source
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.field_paths import without_fields
from shardrun.trainer.data.masks import Mask
from shardrun.trainer.data.readers.rows import PlainText, Reading, Row, RowError, column_key, keyed, listing

PATH_ROLES = ("score", "winner", "split", "mask")
"""The roles whose field may be nested, and need not be in every file."""
_EVERY_TASK = ("split", "mask")


def _given_name(role: str, name: str) -> str:
    """Normalizes a name, and keeps the minus that reverses a score, a winner or a mask."""
    is_reversed = role in ("score", "winner", "mask") and name.startswith("-")
    return f"-{column_key(name)}" if is_reversed else column_key(name)


def ignored_fields(job: Job) -> tuple[str, ...]:
    """The normalized paths in `data.ignore`."""
    return tuple(dict.fromkeys(map(column_key, job.data.ignore)))


def given_columns(job: Job, source: Source) -> dict[str, tuple[str, ...]]:
    """The normalized column names that the job gives each role. A source's own `columns` override `data.columns`."""
    chosen = {**job.data.columns, **source.columns}
    return {
        role: tuple(_given_name(role, name) for name in ([names] if isinstance(names, str) else names))
        for role, names in chosen.items()
        if names
    }


def position_of(name: str) -> int | None:
    """Returns the column number in a name such as `2`, or None. A column that is really named `2` takes precedence."""
    return int(name) if re.fullmatch("[0-9]{1,3}", name) else None


def source_reading(job: Job, source: Source, known_columns: frozenset[str], plain_text: PlainText) -> Reading:
    """Returns the readers' options for a source, given the `known_columns` that the task looks for."""
    given = [name.removeprefix("-") for names in given_columns(job, source).values() for name in names]
    header = job.data.header if source.header is None else source.header
    return Reading(
        known_columns=known_columns.union(name for name in given if position_of(name) is None),
        plain_text=plain_text,
        header=None if header == "auto" else header,
        positions=frozenset(filter(None, map(position_of, given))),
    )


class Columns:
    """The columns of one file, known from its first rows, less the `ignored` fields."""

    def __init__(
        self,
        first_rows: Iterable[Mapping[str, Any]],
        given: Mapping[str, tuple[str, ...]],
        ignored: Sequence[str] = (),
    ) -> None:
        self.rows = [keyed(row) for row in first_rows]
        self.names = list(dict.fromkeys(name for row in self.rows for name in row))
        self.given = {role: tuple(map(self._named, names)) for role, names in given.items()}
        for role, names in self.given.items():
            if both := [name for name in names if name.removeprefix("-") in ignored]:
                raise RowError(f"{both[0]!r} is both in data.columns.{role} and in data.ignore. Keep one")
            if role in _EVERY_TASK and len(names) > 1:
                raise RowError(f"data.columns.{role} names {listing(names)}. Name one field")
        self.split = self.given.pop("split", (None,))[0]
        """The path of `data.columns.split`, if the job has one."""
        mask = self.given.pop("mask", ("",))[0]
        self.mask = Mask.named(mask, self.rows) if mask else None
        self.rows = [without_fields(row, ignored)[0] for row in self.rows]
        self.names = [name for name in self.names if name not in ignored]
        # A stray `answer` among documents should not decide the row format.
        least = len(self.rows) / 2 if all("text" in row for row in self.rows) else 1
        self._usual = [name for name in self.names if sum(name in row for row in self.rows) >= least]

    def _named(self, name: str) -> str:
        position = None if name in self.names else position_of(name)
        return self.names[position - 1] if position and position <= len(self.names) else name

    def without(self, *roles: str) -> "Columns":
        """Returns the same columns, as if the job named none for these roles."""
        given = {role: names for role, names in self.given.items() if role not in roles}
        return Columns(self.rows, given)

    def only(self, roles: Sequence[str], task: str) -> None:
        """Raises `RowError` if the job names columns for a role that is not among the task's `roles`."""
        if foreign := [role for role in self.given if role not in roles]:
            raise RowError(
                f"data.columns.{foreign[0]} is not a role of {task}. "
                f"Its roles are {', '.join([*roles, *_EVERY_TASK])}"
            )

    def find(self, role: str, names: Sequence[str], taken: Sequence[str] = ()) -> tuple[str, ...]:
        """Returns the columns that the job gives the role, or else the first of `names` that is present and free."""
        for name in self.given.get(role, ()):
            if name not in self.names:
                nearest = difflib.get_close_matches(name, self.names, n=1)
                raise RowError(
                    f"data.columns.{role} names {name!r}, but the columns are {listing(self.names)}. "
                    + (f"Use {nearest[0]!r}, if that is the one" if nearest else "Name one, or count from 1")
                )
        if role in self.given:
            return self.given[role]
        taken = [*taken, *(name for other in self.given.values() for name in other)]
        return next(((name,) for name in names if name in self._usual and name not in taken), ())

    def require(self, role: str, names: Sequence[str], taken: Sequence[str] = ()) -> tuple[str, ...]:
        """Like `find`, but raises `RowError` if there is no such column."""
        if found := self.find(role, names, taken):
            return found
        raise RowError(
            f"the column for the {role} is missing: none of {listing(self.names)} is named like "
            f"{listing(names, 3)}. Say which one it is with data.columns.{role}=NAME, or by its number from 1"
        )


def source_columns(job: Job, source: Source, first_rows: Iterable[Row]) -> Columns:
    """The columns of one of the source's files, with the roles and the ignored fields that the job gives."""
    return Columns((row.values for row in first_rows), given_columns(job, source), ignored_fields(job))
