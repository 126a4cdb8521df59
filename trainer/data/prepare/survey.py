"""The first pass over a split's sources: it checks and counts every row before any is tokenized."""

import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from shardrun.trainer.config.data import Data, Source
from shardrun.trainer.data.columns import source_columns
from shardrun.trainer.data.prepare.doubts import Doubts
from shardrun.trainer.data.prepare.hold_out import held_out_count, shuffled, stratified
from shardrun.trainer.data.prepare.row_checks import SourceChecker, check_roles_are_read
from shardrun.trainer.data.prepare.split_column import Division, count_splits, divide, split_column
from shardrun.trainer.data.prepare.store import Place, RowCount, SplitSummary
from shardrun.trainer.data.prepare.workers import PendingRow
from shardrun.trainer.data.readers.rows import Reading, Row, RowError, SetAside
from shardrun.trainer.data.readers.sources import Part, find_parts
from shardrun.trainer.data.row_encoder import FIRST_ROWS, RowEncoder, RowFormat
from shardrun.trainer.run.progress import report
from shardrun.trainer.util.errors import UserError

UNUSED, KEPT, HELD_OUT = 0, 1, 2
# About three windows, at the four characters that a token of English has.
_PASSAGE_CHARACTERS_PER_TOKEN = 12
_REPORTED_ROWS = 1000


def count(counts: dict[str, RowCount], reason: str, origin: str) -> None:
    """Counts one more row under `reason`, and keeps its `origin` if it is the first."""
    counts.setdefault(reason, RowCount(0, origin)).rows += 1


def source_names(sources: Sequence[Source]) -> list[str]:
    """Short names that tell the sources apart in scores and tables."""
    paths = [Path(source.path) for source in sources]
    names = [path.name.partition(".")[0].strip("*") or path.parent.name for path in paths]
    if len(set(names)) < len(names):
        shared = os.path.commonpath([path.absolute().parent for path in paths])
        names = [
            ":".join(filter(None, [s.path.removeprefix(shared).lstrip("/"), s.subset, s.split]))
            for s in sources
        ]
    return [name if names.count(name) == 1 else f"{name}#{index + 1}" for index, name in enumerate(names)]


@dataclass
class Survey:
    """A split's files, their row formats, and whether each row is trained on, held out or unused."""

    encoder: RowEncoder
    sources: Sequence[Source]
    purpose: str
    """The split's name: train, eval or test."""
    doubts: Doubts = field(default_factory=Doubts)
    parts: list[tuple[int, Part]] = field(init=False)
    """The split's files, each with the index of its source."""
    formats: dict[int, RowFormat] = field(default_factory=dict)
    """The row format of each file, by its index in `parts`."""
    row_uses: bytearray = field(default_factory=bytearray)
    """For each row: `UNUSED`, `KEPT` or `HELD_OUT`."""
    labels: Counter[str] = field(default_factory=Counter)
    set_aside: dict[str, RowCount] = field(default_factory=dict)
    checkers: list[SourceChecker] = field(init=False)
    """For each source, what became of the fields of its usable rows."""
    divisions: dict[int, Division | None] = field(default_factory=dict)
    """For each source with a column of split names: which rows this split takes, or None for all."""
    _divided: set[int] = field(default_factory=set)
    """The indexes in `parts` of the files that have that column."""
    _label_sets: dict[tuple[str, ...], int] = field(default_factory=dict)
    _row_label_sets: array = field(default_factory=lambda: array("i"))
    """For a task that labels whole rows: each usable row's number in `_label_sets`."""

    def __post_init__(self) -> None:
        encoding = self.encoder.job.data.encoding
        found = [find_parts(source, self.purpose, encoding) for source in self.sources]
        self.parts = [(index, part) for index, parts in enumerate(found) for part in parts]
        self.checkers = [
            SourceChecker(self.encoder, source, self.purpose, name, self.doubts)
            for source, name in zip(self.sources, source_names(self.sources), strict=True)
        ]

    def identity(self) -> list[object]:
        """What identifies the sources and their contents in the cache key."""
        return [[part.identity() for _, part in self.parts], [source.model_dump() for source in self.sources]]

    def _reading(self, part: Part) -> Reading:
        passage = _PASSAGE_CHARACTERS_PER_TOKEN * self.encoder.window_length
        return replace(self.encoder.reading(part.source), passage_characters=passage)

    def take(self, notify: Callable[[str], None]) -> None:
        """Runs the first pass, which fills in `formats`, `row_uses` and `labels`. Raises `UserError` for a bad row."""
        usable: Counter[int] = Counter()
        for index, (source, part) in enumerate(self.parts):
            before = len(self.row_uses)
            self._check(index, part, notify)
            usable[source] += self.row_uses.count(KEPT, before)
            if len(self.row_uses) == before and index not in self._divided:
                if sum(other == source for other, _ in self.parts) == 1:
                    raise UserError(f"{part.name} is empty: it has no rows. Add some, or give another file.")
                notify(f"{part.name} is empty.")
        for index, given in enumerate(self.sources):
            self.checkers[index].finish()
            if not usable[index]:
                reasons = "; ".join(
                    f"{reason} ({counted.first})" for reason, counted in self.set_aside.items()
                )
                raise UserError(
                    f"No row of {given.path} can be used: {reasons or 'its files are empty'}. "
                    "Check the data, and data.columns."
                )

    def find_formats(self) -> None:
        """Fills in `formats` alone, from each file's first rows."""
        for index, (_, part) in enumerate(self.parts):
            self._check(index, part, lambda notice: None, only_format=True)

    def _divide(
        self, source: int, part: Part, column: str, is_given: bool, notify: Callable[[str], None]
    ) -> None:
        """Reads the whole source for the names of its splits, since a file is often sorted by them."""
        parts = [each for own, each in self.parts if own == source]
        counts = count_splits(
            (row.values for each in parts for row in each.rows(self._reading(each))), column
        )
        self.divisions[source] = division = divide(part, self.purpose, column, counts, is_given)
        if division and division.left_out:
            notify(f"{part.source.path}: {division.notice(self.purpose)}")

    def _taken(self, index: int, rows: Iterator[Row]) -> Iterator[Row]:
        """The rows of a file that belong to this split."""
        division = self.divisions.get(self.parts[index][0]) if index in self._divided else None
        return (row for row in rows if division.takes(row.values)) if division else rows

    def _check(
        self, index: int, part: Part, notify: Callable[[str], None], only_format: bool = False
    ) -> None:
        rows = part.rows(replace(self._reading(part), notify=notify))
        if not (first := list(islice(rows, FIRST_ROWS))):
            return
        row, name, source = first[0], part.name, self.parts[index][0]
        try:
            columns = source_columns(self.encoder.job, part.source, first)
            if split := split_column(columns):
                if source not in self.divisions:
                    self._divide(source, part, split, bool(columns.split), notify)
                self._divided.add(index)
                rows = self._taken(index, chain(first, rows))
                if not (first := list(islice(rows, FIRST_ROWS))):
                    return
                row, columns = first[0], source_columns(self.encoder.job, part.source, first)
            origin = f"{name}, {row.unit} {row.number}"
            with self.doubts.about(origin):
                self.encoder.check_columns(columns)
            self.formats[index] = row_format = self.encoder.row_format(columns)
            with self.doubts.about(origin):
                check_roles_are_read(columns, row_format)
            if row_format.notice:
                notify(f"{part.source.path}: {row_format.notice}")
            if only_format:
                return
            divided_by = split if self.divisions.get(source) else None
            for row in chain(first, rows):
                origin = f"{name}, {row.unit} {row.number}"
                if len(self.row_uses) % _REPORTED_ROWS == 0:
                    report(f"{len(self.row_uses):,} rows")
                try:
                    record = self.checkers[source].read(
                        row.values, row_format, columns.mask, divided_by, origin
                    )
                    self._count_labels(self.encoder.labels_of(record))
                    self.row_uses.append(KEPT)
                except SetAside as reason:
                    count(self.set_aside, str(reason), origin)
                    self.row_uses.append(UNUSED)
        except RowError as error:
            raise UserError(f"{part.name}, {row.unit} {row.number}: {error}.") from None

    def _count_labels(self, labels: Iterable[str]) -> None:
        self.labels.update(labels := tuple(labels))
        if self.encoder.job.traits.problems:
            self._row_label_sets.append(self._label_sets.setdefault(labels, len(self._label_sets)))

    def _rarest_classes(self) -> np.ndarray:
        """Returns a number for the rarest class in each set of labels. Rows are stratified by that class."""
        rarest = [
            min(labels, key=self.labels.__getitem__, default="").casefold() for labels in self._label_sets
        ]
        return np.unique(rarest, return_inverse=True)[1]

    def draw(self, data: Data) -> None:
        """Holds rows out, then samples the rest, so that the held-out rows do not depend on `max_samples`."""
        row_uses = np.frombuffer(self.row_uses, np.uint8)
        usable = np.flatnonzero(row_uses)
        order = shuffled(usable, data.seed)
        held = 0 if data.eval else held_out_count(data.eval_size, len(usable))
        if held >= len(usable):
            raise UserError(
                f"data.eval_size holds out {held} rows, and there are only {len(usable)}. Lower it, or set it to 0."
            )
        if held and self._label_sets and data.stratify is not False:
            classes = np.zeros(len(row_uses), np.int64)
            classes[usable] = self._rarest_classes()[np.asarray(self._row_label_sets)]
            order = stratified(order, classes, held)
        row_uses[order[:held]] = HELD_OUT
        if data.max_samples:
            row_uses[order[held + data.max_samples :]] = UNUSED

    def items(self, splits: dict[int, str]) -> Iterator[PendingRow]:
        """Reads the files again, and yields each used row with the split that `splits` has for its use."""
        row = -1
        for index, (source, part) in enumerate(self.parts):
            name = part.name
            for values, number, unit in self._taken(index, part.rows(self._reading(part))):
                row += 1
                if row < len(self.row_uses) and (row_use := self.row_uses[row]):
                    place = Place(source, row, index, unit == "line", number)
                    yield PendingRow(values, self.formats[index], place, splits[row_use], name)
        if row + 1 != len(self.row_uses):
            raise UserError(f"The files of data.{self.purpose} changed while they were read. Try again.")

    def summary(self, own_rows: bool) -> SplitSummary:
        """Starts a split's summary. `own_rows` is false for a hold-out, whose set-aside rows count under train."""
        described: list[dict[str, None]] = [{} for _ in self.sources]
        for index, row_format in self.formats.items():
            roles = ", ".join(f"{role}: {' + '.join(names)}" for role, names in row_format.columns.items())
            described[self.parts[index][0]][f"{row_format.kind} ({roles})"] = None
        return SplitSummary(
            source_names(self.sources),
            [source.weight for source in self.sources],
            [part.name for _, part in self.parts],
            ["; ".join(texts) for texts in described],
            set_aside=self.set_aside if own_rows else {},
        )
