"""Entities that are given as character spans, as annotation tools export them, turned into words with IOB2 tags."""

import re
import unicodedata
from bisect import bisect_left
from itertools import pairwise
from typing import Any, NamedTuple

from shardrun.trainer.data.labels.classes import written_label
from shardrun.trainer.data.readers.rows import RowError, keyed

# Scripts that put no spaces between words: Thai, Lao, kana and Han.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_STARTS = ("start", "start_offset", "startoffset", "start_char", "begin", "beginoffset")
_ENDS = ("end", "end_offset", "endoffset", "end_char")
_TYPES = ("label", "labels", "type", "entity", "entity_type", "entity_group", "tag")


class Span(NamedTuple):
    """An entity, from its first character up to the one after its last."""

    start: int
    end: int
    kind: str


def are_spans(value: Any) -> bool:
    """Whether a cell holds spans and not tags."""
    return isinstance(value, list) and any(isinstance(item, list | tuple | dict) for item in value)


def _is_alone(character: str) -> bool:
    return unicodedata.category(character)[0] in "PS" or bool(re.match(f"[{_UNSPACED}]", character))


def word_places(text: str) -> list[tuple[int, int]]:
    """Returns each word's start and end. A punctuation mark, or a character of a script without spaces, is one word."""
    places: list[tuple[int, int]] = []
    for at, character in enumerate(text):
        if character.isspace():
            continue
        joins = bool(places) and places[-1][1] == at
        is_mark = unicodedata.category(character)[0] == "M"
        if joins and (is_mark or not (_is_alone(character) or _is_alone(text[places[-1][0]]))):
            places[-1] = (places[-1][0], at + 1)
        else:
            places.append((at, at + 1))
    return places


def _span(item: Any, text: str) -> Span:
    quoted = None
    if isinstance(item, dict):
        fields = keyed(item["value"] if isinstance(item.get("value"), dict) else item)
        parts = [
            next((fields[key] for key in keys if key in fields), None) for keys in (_STARTS, _ENDS, _TYPES)
        ]
        quoted = fields.get("text")
    else:
        parts = list(item) if isinstance(item, list | tuple) and len(item) == 3 else [None] * 3
    start, end, kind = (
        written_label(part[0] if isinstance(part, list) and len(part) == 1 else part, "a span")
        for part in parts
    )
    if not (re.fullmatch("[0-9]{1,9}", start) and re.fullmatch("[0-9]{1,9}", end) and kind):
        raise RowError(
            f"{str(item)[:80]} is not a span. Write [start, end, label], or an object with those keys"
        )
    span = Span(int(start), int(end), kind)
    found = text[span.start : span.end]
    is_misquoted = isinstance(quoted, str) and quoted.strip() != found.strip()
    if span.end > len(text) or not found.strip() or is_misquoted:
        raise RowError(
            f"the span from {span.start} to {span.end} covers {found!r}, in a text of {len(text)} characters. "
            "Count characters from 0, with the end one past the entity"
        )
    return span


def tagged_words(text: str, items: list[Any]) -> tuple[list[str], list[str], bool]:
    """Returns the text's words, their tags, and whether a word was split because a span starts or ends inside it."""
    spans = sorted({_span(item, text) for item in items})
    for first, second in pairwise(spans):
        if second.start < first.end:
            raise RowError(
                f"the spans {text[first.start : first.end]!r} and {text[second.start : second.end]!r} overlap, "
                "and a word can have only one tag. Keep one of them"
            )
    whole, edges = word_places(text), {edge for span in spans for edge in span[:2]}
    places = [
        part
        for start, end in whole
        for part in pairwise([start, *(at for at in range(start + 1, end) if at in edges), end])
    ]
    starts, tags = [start for start, _ in places], ["O"] * len(places)
    for span in spans:
        first_word, last_word = bisect_left(starts, span.start), bisect_left(starts, span.end)
        tags[first_word:last_word] = [f"B-{span.kind}", *[f"I-{span.kind}"] * (last_word - first_word - 1)]
    return [text[start:end] for start, end in places], tags, len(places) > len(whole)
