"""Doubts: errors for rows that can be read, but perhaps wrongly or at too great a cost.

A doubt stops a new run. For a run that has already trained on those rows it is only a notice, so that the run can be
resumed and scored. The fingerprint of its examples shows whether they are still the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from shardrun.trainer.data.readers.rows import RowError
from shardrun.trainer.util.errors import UserError

_MOST_KEPT = 5


@dataclass
class Doubts:
    """Raises each doubt as a `UserError` or, if they `are_waived` for a run that has begun, collects it as a notice."""

    are_waived: bool = False
    messages: list[str] = field(default_factory=list)

    def add(self, message: str) -> None:
        if not self.are_waived:
            raise UserError(message)
        if len(self.messages) < _MOST_KEPT:
            self.messages.append(message)

    @contextmanager
    def about(self, origin: str) -> Iterator[None]:
        """Turns a `RowError` in the block into a doubt about the row at `origin`."""
        try:
            yield
        except RowError as error:
            self.add(f"{origin}: {error}.")

    @property
    def notices(self) -> list[str]:
        return [f"This run goes on as it began, but a new one is refused: {each}" for each in self.messages]
