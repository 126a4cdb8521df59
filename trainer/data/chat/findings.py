"""What reading a chat finds out besides its messages."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardrun.trainer.data.fields import is_filled
from shardrun.trainer.data.readers.rows import column_key


@dataclass
class Findings:
    """Is filled in while one row's messages and tools are read."""

    keys: dict[tuple[str, bool], None] = field(default_factory=dict)
    """The message keys that hold a value, each with whether it was used, as an ordered set."""
    notes: list[str] = field(default_factory=list)
    """What the user is told was done to the row."""
    corrections: set[str] = field(default_factory=set)
    """The names of the `corrections.CORRECTIONS` that change the row."""
    flagged_context: bool = False
    """Whether `turn-flags` changes a message that is not a reply, which matters only to `train_on: all`."""
    paired: bool = False
    """Whether the last reply was picked as the preferred one of several."""

    def account(self, written: Mapping[Any, Any], used: Container[str], prefix: str = "") -> None:
        """Records the filled keys of a message, or of an object in one. `used` holds normalized names."""
        for name, value in written.items():
            if is_filled(value):
                self.keys[f"{prefix}{name}", column_key(str(name)) in used] = None
