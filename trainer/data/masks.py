"""`data.columns.mask`: a field that says which rows, turns or tokens are trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from shardrun.trainer.data.field_paths import as_flag, item_values, leaves, parsed, value_at
from shardrun.trainer.data.fields import Assumption
from shardrun.trainer.data.readers.rows import RowError, SetAside


@dataclass(frozen=True)
class Mask:
    """A flag on the row, on each message, or in a list beside the turns or tokens. A missing flag counts as false."""

    path: str
    trains: bool = True
    """The value of the flag where text is trained."""
    is_in_file: bool = True
    """Whether the file's first rows have the field. If not, the mask may be meant for another of the job's files."""

    @classmethod
    def named(cls, name: str, first_rows: Sequence[Mapping[str, Any]]) -> Self:
        """Makes the mask from its name in the job. A leading minus inverts it."""
        mask = cls(name.removeprefix("-"), not name.startswith("-"))
        return replace(mask, is_in_file=any(map(mask.is_in, first_rows)))

    def is_in(self, row: Mapping[str, Any]) -> bool:
        """Whether the row has the mask's field anywhere. A message's key may be named without its column."""
        return any(
            path in (self.path, f"{name}.{self.path}")
            for name, value in row.items()
            for path, _ in leaves(parsed(value), name)
        )

    def _is_off(self, values: Sequence[Any]) -> bool:
        flags = [as_flag(value) for value in values]
        if None in flags:
            raise RowError(
                f"the mask {self.path!r} holds {values[flags.index(None)]!r:.40}. Write true or 1, and false or 0"
            )
        return any(flag != self.trains for flag in flags or [False])

    def check_row(self, row: Mapping[str, Any], reads_turns: bool) -> None:
        """Raises `SetAside` if the mask excludes the row, or `RowError` if it marks parts without `reads_turns`."""
        value, is_there = value_at(row, self.path), self.is_in(row)
        if self.trains and not self.is_in_file:
            if is_there:
                raise RowError(f"the file's first rows lack the mask {self.path!r}. Give it to every row")
        elif is_there and (value is None or isinstance(value, list)):
            if not reads_turns:
                raise RowError(
                    f"the mask {self.path!r} marks parts of the row, and such rows are trained whole or not at all. "
                    "Give one flag for each row"
                )
        elif self._is_off([value] if is_there else []):
            raise SetAside(f"{self.path!r} marks the row as not to be trained")

    def untrained(self, row: Mapping[str, Any], assumption: Assumption) -> set[int] | None:
        """Returns the turns or tokens that the mask excludes, or None if this row has no flag for each of them."""
        by_item: Mapping[int, Sequence[Any]] | None = None
        if (listed := item_values(row, self.path)) is not None:
            if (by_item := assumption.lined_up(listed)) is None:
                raise RowError(
                    f"the mask {self.path!r} has {len(listed)} entries, and the row {assumption.size} "
                    f"{assumption.about}. Give one for each"
                )
        elif assumption.item_fields:
            own = [[value for path, value in each if path == self.path] for each in assumption.item_fields]
            by_item = dict(zip(assumption.places, own, strict=True))
        if not by_item or not any(by_item.values()):
            return None
        return {place for place, values in by_item.items() if self._is_off(values)}
