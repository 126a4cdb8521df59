"""How far several texts, lists of tokens or chats are the same."""

from collections.abc import Sequence
from typing import Any


def shared_length(*sequences: Sequence[Any]) -> int:
    """The number of items at the start that all the sequences have in common."""
    for at, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return at
    return min(map(len, sequences), default=0)
