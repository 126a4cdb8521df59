"""What reading a chat finds out besides its messages."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardrun.trainer.data.field_paths import Field, leaves
from shardrun.trainer.data.fields import Assumption
from shardrun.trainer.data.readers.rows import column_key, is_filled


class WrittenTurn(NamedTuple):
    """One message as the row has it, before any is split or joined to another."""

    role: str
    is_trained: bool
    unread: list[Field]


@dataclass
class Findings:
    """Is filled in while one row's messages and tools are read."""

    keys: dict[tuple[str, bool], None] = field(default_factory=dict)
    """The message keys that hold a value, each with whether it was used, as an ordered set."""
    notes: list[str] = field(default_factory=list)
    """What the user is told was done to the row."""
    paired: bool = False
    """Whether the last reply was picked as the preferred one of several."""
    turns: list[WrittenTurn] = field(default_factory=list)
    unread: list[Field] = field(default_factory=list)
    """The unread fields of the message that is being read."""
    marked: bool = False
    """Whether a message says itself whether it is trained."""
    untrained: Container[int] = ()
    """The indexes in `turns` of the messages that `data.columns.mask` leaves out. It is set before reading."""

    def account(self, written: Mapping[Any, Any], used: Container[str], prefix: str = "") -> None:
        """Records the filled keys of a message, or of an object in one. `used` holds normalized names."""
        for name, value in written.items():
            if is_filled(value):
                is_used = column_key(str(name)) in used
                self.keys[f"{prefix}{name}", is_used] = None
                if not is_used:
                    self.unread += leaves(value, column_key(f"{prefix}{name}"))

    def assumption(self) -> Assumption:
        """That every reply among the turns is to be trained, unless it is marked otherwise."""
        replies = [index for index, turn in enumerate(self.turns) if turn.role == "assistant"]
        spoken = [index for index, turn in enumerate(self.turns) if turn.role != "system"]
        lists = (range(len(self.turns)), spoken, replies)
        trained = [index for index in replies if self.turns[index].is_trained]
        unread = [self.turns[index].unread for index in trained]
        return Assumption("turns", len(self.turns), trained, lists, unread)
