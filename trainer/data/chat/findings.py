"""Collects what reading a chat reveals besides its messages, such as unread keys and notes for the user."""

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
    """The readers fill this in as they go through one row's messages and tools."""

    keys: dict[tuple[str, bool], None] = field(default_factory=dict)
    """The message keys that hold a value, each with whether it was used, as an ordered set."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user about how the row was changed."""
    paired: bool = False
    """Whether the last reply was picked as the preferred one of several."""
    turns: list[WrittenTurn] = field(default_factory=list)
    unread: list[Field] = field(default_factory=list)
    """The unread fields of the message that is being read."""
    marked: bool = False
    """Whether any message has a weight or a flag that says if it is trained."""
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
        """Returns the assumption that every reply should be trained, unless it is marked otherwise."""
        replies = [index for index, turn in enumerate(self.turns) if turn.role == "assistant"]
        spoken = [index for index, turn in enumerate(self.turns) if turn.role != "system"]
        lists = (range(len(self.turns)), spoken, replies)
        trained = [index for index in replies if self.turns[index].is_trained]
        unread = [self.turns[index].unread for index in trained]
        return Assumption("turns", len(self.turns), trained, lists, unread)
