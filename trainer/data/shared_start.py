"""Finds the common prefix of several texts, token lists or chats."""

from collections.abc import Sequence
from typing import Any


def shared_length(*sequences: Sequence[Any]) -> int:
    for at, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return at
    return min(map(len, sequences), default=0)
