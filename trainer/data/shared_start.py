"""How far several texts, lists of tokens or chats are the same."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any


def shared_length(*sequences: Sequence[Any]) -> int:
    """The number of items at the start that all the sequences have in common."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda items: all(item == items[0] for item in items), columns))
