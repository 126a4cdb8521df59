"""Divides a source by a column that names each row's split, as a folder is divided by the names of its files."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.field_names import flagged_split, split_by_flag
from shardrun.trainer.data.field_paths import as_flag, value_at
from shardrun.trainer.data.fields import MOST_FIELDS
from shardrun.trainer.data.readers.rows import column_key, keyed, listing
from shardrun.trainer.data.readers.sources import Part, split_kind
from shardrun.trainer.util.errors import UserError

_USUAL_NAME = "split"
_KINDS = {"train": ("train",), "eval": ("eval", "test"), "test": ("test",)}


def split_column(columns: Columns) -> str | None:
    """Returns the field that may name each row's split: `data.columns.split`, or else a `split` column with no role."""
    if columns.split:
        is_present = any(value_at(row, columns.split) is not None for row in columns.rows)
        return columns.split if is_present else None
    is_taken = any(_USUAL_NAME in names for names in columns.given.values())
    return _USUAL_NAME if _USUAL_NAME in columns.names and not is_taken else None


def split_of(values: Mapping[str, Any], column: str) -> str:
    """The normalized name of a row's split, or "" if it has none. `values` is the row as it is written."""
    value = value_at(keyed(values), column)
    if flagged_split(column) and (flag := as_flag(False if value is None else value)) is not None:
        return split_by_flag(column, flag)
    return "" if value is None else column_key(str(value)[:100])


def count_splits(rows: Iterable[Mapping[str, Any]], column: str) -> Counter[str]:
    """The number of rows under each name in that column. It stops once the names are too many to be splits."""
    counts: Counter[str] = Counter()
    for values in rows:
        counts[split_of(values, column)] += 1
        if len(counts) > MOST_FIELDS:
            break
    return counts


@dataclass(frozen=True)
class Division:
    """Which of a source's rows are taken."""

    column: str
    taken: frozenset[str]
    counts: Counter[str]

    def takes(self, values: Mapping[str, Any]) -> bool:
        return split_of(values, self.column) in self.taken

    @property
    def left_out(self) -> int:
        return sum(rows for name, rows in self.counts.items() if name not in self.taken)

    def notice(self, purpose: str) -> str:
        taken = sorted(name or "(none)" for name in self.taken)
        others = [name or "(none)" for name in self.counts if name not in self.taken]
        notice = (
            f"{self.column!r} divides it, so data.{purpose} takes the rows of {listing(taken)} and not "
            f"the {self.left_out:,} of {listing(others)}."
        )
        if purpose != "train":
            return notice
        return (
            f"{notice} To score those, give it as data.eval or data.test too. "
            "To train on them, list that column in data.ignore."
        )


def divide(part: Part, purpose: str, column: str, counts: Counter[str], is_given: bool) -> Division | None:
    """Chooses the rows of the part's source for `data.<purpose>`, or None if the column does not divide it.

    `is_given` tells whether the job names the column. Raises `UserError` if no row is of the wanted split.
    """
    kinds = {name: split_kind(name) for name in counts if name}
    if is_given and "" in counts and kinds and set(kinds.values()) <= {"eval", "test"}:
        kinds[""] = "train"  # Only the rows that are held out are marked.
    asked = column_key(part.source.split or "")
    if asked and asked in kinds:
        return Division(column, frozenset([asked]), counts)
    # A folder or a data set on the Hub has used up the source's `split` already.
    must_match = bool(asked) and not part.is_chosen_split and (is_given or any(kinds.values()))
    if not kinds or not (must_match or len(set(kinds.values())) > 1 or (is_given and purpose == "train")):
        return None
    for kind in [split_kind(asked)] if must_match else _KINDS[purpose]:
        if taken := frozenset(name for name in kinds if kind and kinds[name] == kind):
            return Division(column, taken, counts)
    raise UserError(
        f"No row of {part.source.path} has {asked if must_match else purpose!r} in {column!r}, which holds "
        f"{listing(kinds)}. Name one of them, as in data.{purpose}.split={next(iter(kinds))}"
        + ("." if is_given or must_match else f", or take all the rows with data.ignore=[{column}].")
    )
