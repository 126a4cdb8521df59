"""The first pass over a split's sources: it checks and counts every row before any is tokenized."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Data, Source
from shardrun.trainer.data.columns import Columns, given_columns
from shardrun.trainer.data.encoding import FIRST_ROWS, Encoding, Shape
from shardrun.trainer.data.rows import Reading, RowError, SetAside, keyed
from shardrun.trainer.data.sources import Part, find_parts
from shardrun.trainer.data.store import Place, Summary, Tally
from shardrun.trainer.data.workers import Item

UNUSED, KEPT, HELD_OUT = 0, 1, 2
_AUTO_EVAL_SHARE, _AUTO_EVAL_ROWS = 0.05, 1000
# About three windows, at the four characters that a token of English has.
_PASSAGE_CHARACTERS_PER_TOKEN = 12


def count(tallies: dict[str, Tally], reason: str, origin: str) -> None:
    tallies.setdefault(reason, Tally(0, origin)).rows += 1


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
    encoding: Encoding
    sources: Sequence[Source]
    purpose: str
    parts: list[tuple[int, Part]] = field(init=False)
    """Each with the index of its source."""
    shapes: dict[int, Shape] = field(default_factory=dict)
    fates: bytearray = field(default_factory=bytearray)
    """For each row: `UNUSED`, `KEPT` or `HELD_OUT`."""
    labels: Counter[str] = field(default_factory=Counter)
    set_aside: dict[str, Tally] = field(default_factory=dict)

    def __post_init__(self) -> None:
        found = [find_parts(source, self.purpose) for source in self.sources]
        self.parts = [(index, part) for index, parts in enumerate(found) for part in parts]

    def identity(self) -> list[object]:
        return [[part.identity() for _, part in self.parts], [source.model_dump() for source in self.sources]]

    def _reading(self, part: Part) -> Reading:
        given = given_columns(self.encoding.job, part.source)
        passage = _PASSAGE_CHARACTERS_PER_TOKEN * self.encoding.window_length
        return Reading(self.encoding.known_columns.union(*given.values()), self.encoding.plain_text, passage)

    def take(self, notify: Callable[[str], None]) -> None:
        usable: Counter[int] = Counter()
        for index, (source, part) in enumerate(self.parts):
            before = len(self.fates)
            self._check(index, part, notify)
            usable[source] += self.fates.count(KEPT, before)
            if len(self.fates) == before:
                if sum(other == source for other, _ in self.parts) == 1:
                    raise UserError(f"{part.name} is empty: it has no rows. Add some, or give another file.")
                notify(f"{part.name} is empty.")
        for index, given in enumerate(self.sources):
            if not usable[index]:
                reasons = "; ".join(f"{reason} ({tally.first})" for reason, tally in self.set_aside.items())
                raise UserError(
                    f"No row of {given.path} can be used: {reasons or 'its files are empty'}. "
                    "Check the data, and data.columns."
                )

    def _check(self, index: int, part: Part, notify: Callable[[str], None]) -> None:
        rows = part.rows(replace(self._reading(part), notify=notify))
        first = list(islice(rows, FIRST_ROWS))
        if not first:
            return
        row = first[0]
        try:
            shape = self.encoding.shape(Columns(first, given_columns(self.encoding.job, part.source)))
            self.shapes[index] = shape
            if shape.notice:
                notify(f"{part.source.path}: {shape.notice}")
            for row in chain(first, rows):
                try:
                    self.labels.update(self.encoding.labels_of(shape.read(keyed(row.values))))
                    self.fates.append(KEPT)
                except SetAside as reason:
                    count(self.set_aside, str(reason), f"{part.name}, {row.unit} {row.number}")
                    self.fates.append(UNUSED)
        except RowError as error:
            raise UserError(f"{part.name}, {row.unit} {row.number}: {error}.") from None

    def draw(self, data: Data) -> None:
        """Holds rows out, then samples the rest, so that the held-out rows do not depend on `max_samples`."""
        fates = np.frombuffer(self.fates, np.uint8)
        usable = np.flatnonzero(fates)
        # NumPy promises a stable stream for its raw generators only, not for `permutation`.
        order = usable[np.argsort(np.random.PCG64(data.seed).random_raw(len(usable)), kind="stable")]
        held = 0 if data.eval else _held_out_rows(data.eval_size, len(usable))
        if held >= len(usable):
            raise UserError(
                f"data.eval_size holds out {held} rows, and there are only {len(usable)}. Lower it, or set it to 0."
            )
        fates[order[:held]] = HELD_OUT
        if data.max_samples:
            fates[order[held + data.max_samples :]] = UNUSED

    def items(self, splits: dict[int, str]) -> Iterator[Item]:
        """The second pass: the rows that are used, each with the split that its fate sends it to."""
        row = -1
        for index, (source, part) in enumerate(self.parts):
            name = part.name
            for values, number, unit in part.rows(self._reading(part)):
                row += 1
                if row < len(self.fates) and (fate := self.fates[row]):
                    place = Place(source, row, index, unit == "line", number)
                    yield Item(values, self.shapes[index], place, splits[fate], name)
        if row + 1 != len(self.fates):
            raise UserError(f"The files of data.{self.purpose} changed while they were read. Try again.")

    def summary(self, own_rows: bool) -> Summary:
        """`own_rows` is false for rows held out, whose source's faults are counted with the training data."""
        described: list[dict[str, None]] = [{} for _ in self.sources]
        for index, shape in self.shapes.items():
            roles = ", ".join(f"{role}: {' + '.join(names)}" for role, names in shape.columns.items())
            described[self.parts[index][0]][f"{shape.kind} ({roles})"] = None
        return Summary(
            source_names(self.sources),
            [source.weight for source in self.sources],
            [part.name for _, part in self.parts],
            ["; ".join(texts) for texts in described],
            set_aside=self.set_aside if own_rows else {},
        )


def _held_out_rows(size: int | float | str, rows: int) -> int:
    if isinstance(size, str):
        return min(int(rows * _AUTO_EVAL_SHARE), _AUTO_EVAL_ROWS)
    return size if isinstance(size, int) else max(round(size * rows), size > 0)
