"""`data.columns.mask`: a field that says which rows, turns or tokens are trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardrun.trainer.data.field_paths import Field, as_flag, item_values, value_at
from shardrun.trainer.data.fields import Assumption
from shardrun.trainer.data.readers.rows import RowError, SetAside


@dataclass(frozen=True)
class Mask:
    """A flag on the row, a list of flags beside its turns or tokens, or a flag on each of its messages."""

    path: str
    trains: bool = True
    """The value of the flag where text is trained."""

    def _is_off(self, value: Any) -> bool:
        if (flag := as_flag(value)) is None:
            raise RowError(f"the mask {self.path!r} holds {value!r:.40}. Write true or 1, and false or 0")
        return flag != self.trains

    def is_on_row(self, row: Mapping[str, Any]) -> bool:
        """Whether the row has it as one flag. Raises `SetAside` if that leaves the row out."""
        value = value_at(row, self.path)
        if value is None or isinstance(value, list):
            return False
        if self._is_off(value):
            raise SetAside(f"{self.path!r} marks the row as not to be trained")
        return True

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
            by_item = dict(zip(assumption.places, map(self._among, assumption.item_fields), strict=True))
        if not by_item or not any(by_item.values()):
            return None
        return {place for place, values in by_item.items() if any(map(self._is_off, values))}

    def _among(self, fields: Sequence[Field]) -> list[Any]:
        return [value for path, value in fields if path == self.path]
