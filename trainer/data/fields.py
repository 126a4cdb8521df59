"""Accounts for every field of the rows: each column and message key is used, harmless, ignored or in a notice."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardrun.trainer.data.field_paths import Field, is_within
from shardrun.trainer.data.readers.rows import column_key, is_filled, listing

Kind = Literal["column", "message key"]
Status = Literal["used", "harmless", "ignored", "unused"]

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
_HARMLESS = re.compile(
    r"""(.*_)?(id|uid|uuid|guid|hash|timestamp|url|at)
    | qid | idx | index | unnamed:_\d+ | __index_level_\d+__
    | date | time | datetime | created | updated
    | meta | metadata | license | split | (schema_?)?version
    | parallel_tool_calls | cache_control | cache_point | (thought_)?signature | (finish|stop)_reason | usage""",
    re.VERBOSE,
)
# Rows whose keys are themselves data could otherwise fill the memory.
MOST_FIELDS = 1000
_OTHERS = "(others)"
_NAMED = 50
_ADVICE: Mapping[Kind, str] = {
    "column": "Give one a role in data.columns, where a role may have a list of columns, or list it in data.ignore.",
    "message key": "Move what matters into the message's text, or list it in data.ignore.",
}


def reply_name(value: Any) -> str:
    """Normalizes a name for a reply, so that `Model A` and `model_a` are the same."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return "_".join(str(value).casefold().strip("[]()").split())


@dataclass(frozen=True)
class Assumption:
    """What a reader assumes about a row's replies, turns or tokens. `unread_fields` looks for fields that disagree."""

    about: Literal["order", "turns", "tokens"]
    """`order`: the rival replies stand from best to worst. `turns`: every reply of the chat is one to imitate.
    `tokens`: every token that has a label is to be trained."""
    size: int = 0
    """The number of replies, turns or tokens."""
    places: Sequence[int] = ()
    """The indexes of the items that the assumption is about, such as the turns that are replies."""
    lists: Sequence[Sequence[int]] = ()
    """The sets of items that a list in the row may line up with, such as all the turns, or only the replies."""
    item_fields: Sequence[Sequence[Field]] = ()
    """For each of `places`, the unread fields in that item."""
    names: Sequence[Collection[str]] = ()
    """For each rival reply, the names by which a field may point at it: its text, column, letter or id."""
    stated: bool = False
    """Whether the user has confirmed it: the job names the chosen column, or the row has a verdict that is read."""
    weighted: bool = False
    """Whether the messages have their own weights, so that only another flag or weight can contradict them."""
    texts: tuple[str, ...] = ()
    """The row's texts up to its last reply, which reveal other rows that answer the same prompt."""
    in_columns: bool = False
    """Whether each rival reply has a column, and none is named as the chosen one."""
    describing: Collection[str] = ()
    """The columns that each describe one rival reply, as `model_b` does `response_b`."""

    def lined_up(self, entries: Sequence[Any]) -> dict[int, Any] | None:
        """Maps each item's index to its entry in a list. Returns None if the list's length matches none of `lists`."""
        places = next((each for each in self.lists if len(each) == len(entries)), None)
        return None if places is None else dict(zip(places, entries, strict=True))

    def named(self, value: Any) -> tuple[int] | None:
        """Returns the index of the only reply with this name, or None. The tuple tells it from a number in the file."""
        name = reply_name(value)
        calls = {name, name.rpartition("_")[2]} if re.fullmatch(r"\w+_[a-z]", name) else {name}
        found = [place for place, names in enumerate(self.names) if not calls.isdisjoint(names)]
        return (found[0],) if len(found) == 1 else None


class RowFields(NamedTuple):
    """The fields that hold a value in one row, each with whether it was used."""

    columns: Mapping[str, bool]
    """By normalized name."""
    message_keys: Collection[tuple[str, bool]] = ()
    """By name as written. A key of a content part or tool call has a prefix, as in `content.citations`."""
    assumption: Assumption | None = None


@dataclass
class FieldUse:
    """What became of one field in some rows of a source."""

    split: str
    source: str
    kind: Kind
    name: str
    status: Status
    first: str
    """The file and row where it first has this status."""
    rows: int = 0


def is_harmless(name: str) -> bool:
    """Whether a field's name shows it to be bookkeeping, such as an id or a timestamp."""
    return bool(_HARMLESS.fullmatch(column_key(_WORD_START.sub("_", name.rpartition(".")[2]))))


def column_uses(row: Mapping[str, Any], used: Collection[str]) -> dict[str, bool]:
    """Maps each non-empty column to whether it is `used`. An object such as `translation` is listed key by key."""
    uses: dict[str, bool] = {}
    for name, value in row.items():
        if name not in used and isinstance(value, dict) and any(column_key(str(k)) in used for k in value):
            uses |= {f"{name}.{k}": column_key(str(k)) in used for k in value if is_filled(value[k])}
        elif is_filled(value):
            uses[name] = name in used
    return uses


@dataclass
class FieldCounter:
    """Counts the fields of one source's rows."""

    split: str
    source: str
    ignored: Collection[str] = ()
    """The normalized names in `data.ignore`."""
    uses: dict[tuple[Kind, str, bool], FieldUse] = field(default_factory=dict)

    def add(self, written: Mapping[str, Any], fields: RowFields, origin: str) -> None:
        """Counts one row. `written` is the row under its own column names."""
        spellings: dict[str, str] = {}
        for name in written:
            key = column_key(name)
            if (other := spellings.get(key)) is None:
                spellings[key] = name
                continue
            # Of two names that differ only in case or spacing, `rows.keyed` keeps one.
            lost, spellings[key] = (name, other) if other == key else (other, name)
            if is_filled(written[lost]):
                self._count("column", lost, False, origin)
        for key, used in fields.columns.items():
            self._count("column", spellings.get(key, key), used, origin)
        for name, used in fields.message_keys:
            self._count("message key", name, used, origin)

    def _count(self, kind: Kind, name: str, used: bool, origin: str) -> None:
        if (kind, name, used) not in self.uses:
            name = name if len(self.uses) < MOST_FIELDS else _OTHERS
            status: Status = "used" if used else "harmless" if is_harmless(name) else "unused"
            if not used and is_within(column_key(name), self.ignored):
                status = "ignored"
            self.uses.setdefault(
                (kind, name, used), FieldUse(self.split, self.source, kind, name, status, origin)
            )
        self.uses[kind, name, used].rows += 1


def unused_field_notices(uses: Iterable[FieldUse]) -> list[str]:
    """Returns one notice for the unused columns and one for the unused message keys, naming each field once."""
    firsts: dict[Kind, dict[str, str]] = {kind: {} for kind in _ADVICE}
    for use in uses:
        if use.status == "unused":
            firsts[use.kind].setdefault(use.name, use.first)
    notices = []
    for kind, origins in firsts.items():
        by_origin: dict[str, list[str]] = {}
        for name, origin in list(origins.items())[:_NAMED]:
            by_origin.setdefault(origin, []).append(name)
        named = [f"{listing(names, _NAMED)} (first: {origin})" for origin, names in by_origin.items()]
        if len(origins) > _NAMED:
            named.append(f"{len(origins) - _NAMED:,} more, which `shardrun data` lists")
        if named:
            subject = f"{kind.capitalize()}s that are" if len(origins) > 1 else f"A {kind} that is"
            notices.append(
                f"{subject} not trained on or shown to the model: {'; '.join(named)}. {_ADVICE[kind]}"
            )
    return notices
