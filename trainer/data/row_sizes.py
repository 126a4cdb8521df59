"""Limits how much text is tokenized at once: a long document goes in pieces, and any other long row is refused.

A tokenizer needs over a hundred bytes for each character of a text, and aborts the process when they are not there.
"""

import re
from collections.abc import Callable
from typing import Any

from shardrun.trainer.data.readers.rows import RowError

MOST_CHARACTERS = 2**22
"""The most characters that are tokenized in one call."""
_CHARACTERS_PER_TOKEN = 8
# Each reply of a row is tokenized with the whole prompt.
_TEXTS_PER_ROW = 4
_SEARCHED = 4096
_LAST_WORD_END = re.compile(r".*\w(?= \w)|.*\w(?=\W)", re.DOTALL)


def characters(value: Any) -> int:
    """The length of all the texts in some nested lists, tuples and dicts. Any other value counts as a short word."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, list | tuple):
        return sum(map(characters, value)) if value and not isinstance(value[0], int) else 4 * len(value)
    return sum(map(characters, value.values())) if isinstance(value, dict) else 4


def check_sizes(sizes: list[int], max_length: int) -> None:
    """Raises `RowError` if a row is too large to tokenize. `sizes` has the characters in each of its sequences."""
    most = max(MOST_CHARACTERS, _CHARACTERS_PER_TOKEN * max_length)
    if max(sizes, default=0) > most:
        raise RowError(
            f"the row has {max(sizes):,} characters in one example, and the limit is {most:,}, which is far more "
            f"than the {max_length:,} tokens that can be trained. Shorten the row, or remove it"
        )
    if sum(sizes) > _TEXTS_PER_ROW * most:
        raise RowError(
            f"the row's {len(sizes):,} replies, each with the prompt, have {sum(sizes):,} characters, and the limit "
            f"is {_TEXTS_PER_ROW * most:,}. Shorten the prompt, keep fewer replies, or remove the row"
        )


def ids_in_pieces(text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
    """Tokenizes a text of any length, cutting a long one between words.

    Each piece is tokenized after the character before it, since some tokenizers put a space before a text's start.
    """
    ids: list[int] = []
    start = 0
    while start < len(text):
        end = start + MOST_CHARACTERS
        if end < len(text) and (found := _LAST_WORD_END.match(text, end - _SEARCHED, end)):
            end = found.end()
        before = text[max(0, start - 1) : start]
        lead, piece = tokenize(before), tokenize(before + text[start:end])
        ids += piece[len(lead) :] if piece[: len(lead)] == lead else tokenize(text[start:end])
        start = end
    return ids
