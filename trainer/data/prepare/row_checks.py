"""What the first pass checks in each row of a source, besides what the row format itself requires."""

from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from typing import Any

from shardrun.trainer.config.data import Source
from shardrun.trainer.data.columns import PATH_ROLES, Columns, given_columns, ignored_fields
from shardrun.trainer.data.field_paths import is_within, without_fields
from shardrun.trainer.data.fields import FieldCounter, RowFields
from shardrun.trainer.data.masks import Mask
from shardrun.trainer.data.prepare.doubts import Doubts
from shardrun.trainer.data.readers.rows import RowError, column_key, is_filled, keyed, listing
from shardrun.trainer.data.row_encoder import RowEncoder, RowFormat
from shardrun.trainer.data.unread_fields import UnreadFields


def check_roles_are_read(columns: Columns, row_format: RowFormat) -> None:
    """Raises `RowError` if the job gives a column a role, and the file's format does not read that column."""
    read = set(chain(*row_format.columns.values()))
    for role, names in columns.given.items():
        if role not in PATH_ROLES and (idle := [name for name in names if name not in read]):
            raise RowError(
                f"data.columns.{role} names {listing(idle)}, which rows that are read as {row_format.kind} have no "
                f"place for: they take {listing(sorted(read))}. Remove it"
            )


class SourceChecker:
    """Reads one source's rows, and keeps account of their fields."""

    def __init__(self, encoder: RowEncoder, source: Source, purpose: str, name: str, doubts: Doubts) -> None:
        self._doubts = doubts
        self._encoder, self._ignored = encoder, ignored_fields(encoder.job)
        given = given_columns(encoder.job, source)
        self.paths = {path.removeprefix("-"): role for role in PATH_ROLES for path in given.get(role, ())}
        """The role of each field that the job names by its path."""
        self.missing = {*self.paths, *self._ignored}
        """Those of them, and of `data.ignore`, that no row has had so far."""
        self.counter = FieldCounter(purpose, name, self._ignored)
        self._unread = UnreadFields(self._ignored)

    def read(
        self,
        written: dict[str, Any],
        row_format: RowFormat,
        mask: Mask | None,
        split: str | None,
        origin: str,
    ) -> Any:
        """Returns the row's record. `split` is the column that divides its file. Raises `RowError` or `SetAside`."""
        whole = keyed(written)
        row, dropped = without_fields(whole, self._ignored)
        if self.missing:
            self.missing -= without_fields(whole, self.missing)[1]
        if mask:
            mask.check_row(row, reads_turns="mask" in row_format.columns)
        with self._doubts.about(origin):
            self._encoder.check_row(row, row_format)
        record = row_format.read(row)
        with self._doubts.about(origin):
            self._encoder.check_size(record)
        fields = row_format.fields(row, record)
        if mask and fields.assumption and fields.assumption.about != "order":
            stated = mask.is_in_file or not mask.trains or fields.assumption.stated
            fields = fields._replace(assumption=replace(fields.assumption, stated=stated))
        fields = self._with_roles(fields, [*self.paths, *filter(None, [split])])
        self._unread.add(row, fields, origin)
        ignored = {name: False for name in dropped if is_filled(whole.get(name))}
        self.counter.add(written, fields._replace(columns={**fields.columns, **ignored}), origin)
        return record

    def _with_roles(self, fields: RowFields, paths: Collection[str]) -> RowFields:
        """Counts the fields that hold one of these paths as used."""
        if not paths and not self.missing:
            return fields
        keys = [column_key(name) for name, _ in fields.message_keys]
        self.missing = {path for path in self.missing if not is_within(path, keys)}

        def has_role(name: str) -> bool:
            return any(is_within(path, [column_key(name)]) for path in paths)

        return fields._replace(
            columns={name: used or has_role(name) for name, used in fields.columns.items()},
            message_keys=[(name, used or has_role(name)) for name, used in fields.message_keys],
        )

    def finish(self) -> None:
        """Raises `UserError` if an unread field may contradict how the rows were read."""
        if refusal := self._unread.refusal(self.paths):
            self._doubts.add(refusal)
