"""The refusals of rows that can be read, but perhaps wrongly or at too great a cost.

They stop a new run. A run that has begun has trained on those rows already, and the fingerprint of its examples shows
whether they are still the same. So it can be resumed and scored.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from shardrun.trainer.data.readers.rows import RowError
from shardrun.trainer.util.errors import UserError

_MOST_KEPT = 5


@dataclass
class Doubts:
    """Raises each refusal, or keeps it if the rows are those of a run that has begun."""

    are_waived: bool = False
    messages: list[str] = field(default_factory=list)

    def add(self, message: str) -> None:
        if not self.are_waived:
            raise UserError(message)
        if len(self.messages) < _MOST_KEPT:
            self.messages.append(message)

    @contextmanager
    def about(self, origin: str) -> Iterator[None]:
        """Takes a `RowError` for a doubt about the row at `origin`."""
        try:
            yield
        except RowError as error:
            self.add(f"{origin}: {error}.")

    @property
    def notices(self) -> list[str]:
        return [f"This run goes on as it began, but a new one is refused: {each}" for each in self.messages]
