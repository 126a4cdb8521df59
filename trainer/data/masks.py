"""`data.columns.mask`: a field that says which rows, turns or tokens are trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from shardrun.trainer.data.field_paths import as_flag, item_values, leaves, parsed, value_at
from shardrun.trainer.data.fields import Assumption
from shardrun.trainer.data.readers.rows import RowError, SetAside


@dataclass(frozen=True)
class Mask:
    """A flag on the row, a list of flags beside its turns or tokens, or a flag on each of its messages.

    In a file that has it, a flag that is missing is false.
    """

    path: str
    trains: bool = True
    """The value of the flag where text is trained."""
    is_in_file: bool = True
    """Whether the file's first rows have it. Another of the job's files may be the one that it is for."""

    @classmethod
    def named(cls, name: str, first_rows: Sequence[Mapping[str, Any]]) -> Self:
        """The mask that the job calls `name`, in which a minus reverses it."""
        mask = cls(name.removeprefix("-"), not name.startswith("-"))
        return replace(mask, is_in_file=any(map(mask.is_in, first_rows)))

    def is_in(self, row: Mapping[str, Any]) -> bool:
        """Whether the row has it anywhere. The key of a message may be named without its column."""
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
        """Raises `SetAside` if it leaves the whole row out, or `RowError` if it cannot be applied.

        `reads_turns` tells whether the row's format applies it to turns or tokens.
        """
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
        """The turns or tokens that it leaves out, or None if it is not on them in this row. Raises `RowError`."""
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
