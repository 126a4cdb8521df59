"""Reads the flags that exclude a message, or a part of its text, from training."""

import re
from collections.abc import Mapping
from typing import Any

from shardrun.trainer.data.readers.rows import RowError, keyed

Segment = tuple[str, bool]
"""A part of a reply's text, and whether it is trained."""

FLAGS = {
    **dict.fromkeys(("loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "compute_loss"), 0),
    **dict.fromkeys(("train", "training", "trainable", "learn"), 0),
    "masked": 1,
}
"""Other tools' spellings of `weight`, each with the value that means that the text is not trained."""
OFFSET_KEYS = ("train_detail", "training_detail")
"""The keys under which Axolotl lists character ranges of a message, each with a flag."""
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"\d+\.?\d*")


def flag_value(value: Any) -> float | None:
    """Reads a flag or a weight, however a file spells it, with 0 for false. None if it is neither."""
    text = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    return float(text) if _NUMBER.fullmatch(text) else _WORDS.get(text)


def part_flags(part: Mapping[str, Any]) -> dict[str, bool]:
    """Maps each training flag on a content part to whether it lets that part be trained."""
    off = {"weight": 0, **FLAGS}
    return {
        key: flag_value(part[key]) != off[key]
        for key in part
        if key in off and flag_value(part[key]) in (0, 1)
    }


def offset_segments(text: str, details: Any) -> list[Segment]:
    """Cuts a text as Axolotl's `train_detail` says. An end is inclusive, and what is not listed is not trained."""
    segments, at = [], 0
    try:
        for detail in sorted(map(keyed, details), key=lambda each: each["begin_offset"]):
            start, end = max(at, detail["begin_offset"]), max(at, detail["end_offset"] + 1)
            segments += [(text[at:start], False), (text[start:end], all(part_flags(detail).values()))]
            at = end
    except (AttributeError, KeyError, TypeError):
        raise RowError(
            'its `train_detail` should look like [{"begin_offset": 0, "end_offset": 6, "train": false}]. Fix it'
        ) from None
    return [*segments, (text[at:], False)]


def untrained_spans(text: str, start: int, end: int, segments: list[Segment]) -> list[tuple[int, int]] | None:
    """Finds the untrained segments of a reply in `text[start:end]`. None if the template has rewritten it."""
    spans = []
    for written, is_trained in segments:
        if not (words := written.strip()):
            continue
        if (found := text.find(words, start, end)) < 0:
            return None
        # A tokenizer joins a space to the word after it, so the spaces before a segment go with it.
        first = len(text[start:found].rstrip()) + start
        start = found + len(words)
        if not is_trained:
            spans.append((first, start))
    return spans
