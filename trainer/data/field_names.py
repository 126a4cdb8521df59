"""Tells from a field's name alone whether it is bookkeeping, picks a side of a pair, or flags a split.

A field is refused for its shape (see `field_shapes`). A name that shows an id, time, size, language or source clears
it.
"""

import re
from functools import lru_cache

from shardrun.trainer.data.fields import MOST_FIELDS, is_harmless
from shardrun.trainer.data.readers.sources import split_kind

WORD = re.compile(r"\d+|[^\W\d_]+")
"""A word or a number in a name."""
_MEASURES = frozenset(
    """token tokens length lengths len char chars characters word words bytes
    time times timestamp timestamps ts created latency duration ms seconds
    ids turn seq sequence embedding embeddings vector logprob logprobs logps temperature seed
    shard chunk page batch sample year
    lang langs language languages locale model models source sources author generator sentiment""".split()  # noqa: SIM905
)
# These say what was measured, and mean nothing alone: `vote_count` may well rank replies.
_QUALIFIERS = frozenset(
    """n num number numbers no count counts total avg index indices idx type name names code in per
    prompt input output completion response responses reply message messages text
    cached reasoning create start end src tgt target generation ref a b c d""".split()  # noqa: SIM905
)
_TOKENIZER_OUTPUTS = ("special_tokens_mask", "offset_mapping")
_MERIT = re.compile("score|rating|reward|grade|vote")
_COUNTS = frozenset(("n", "num", "number", "count"))
_PICKS = frozenset(
    """label swap swapped flip flipped reverse reversed invert inverted winner win wins won
    better best preference preferred choice pick verdict""".split()  # noqa: SIM905
)
_AROUND_PICK = frozenset("is was id side pair order human judge final overall chosen rejected".split())  # noqa: SIM905
_BEFORE_SPLIT = frozenset(("is", "in", "for", "use", "used", "set", "split", "flag", "data"))


def _last_words(path: str) -> list[str]:
    return [word for word in WORD.findall(path.rpartition(".")[2]) if not word.isdigit()]


def is_merit(path: str) -> bool:
    """Whether any part of a path is named like a score for which higher is better."""
    return bool(_MERIT.search(path))


@lru_cache(4 * MOST_FIELDS)
def is_measure(path: str) -> bool:
    """Whether a field is a size, a time, a language or the like, such as `num_tokens`, and so cannot rate a reply."""
    words = set(_last_words(path))
    is_measured = bool(words & _MEASURES) and words <= _MEASURES | _QUALIFIERS
    return (is_measured and not is_merit(path)) or path in _TOKENIZER_OUTPUTS


@lru_cache(4 * MOST_FIELDS)
def is_count(path: str) -> bool:
    """Whether a field counts something, as `num_images` does, so that its 0 or 1 is neither a flag nor an index."""
    return not _COUNTS.isdisjoint(_last_words(path)[:1]) or _last_words(path)[-1:] == ["count"]


@lru_cache(4 * MOST_FIELDS)
def picks_side(path: str) -> bool:
    """Whether a field is named for the outcome of a comparison, as `is_swapped` is and `safety_label` is not."""
    words = set(_last_words(path))
    return bool(words & _PICKS) and words <= _PICKS | _AROUND_PICK | _QUALIFIERS and not is_count(path)


@lru_cache(4 * MOST_FIELDS)
def is_bookkeeping(path: str) -> bool:
    """Whether a field is an id, a time, a size or the like. Being nested under `metadata` does not make it so."""
    return is_measure(path) or any(is_harmless(key) for key in path.split(".") if not key.startswith("meta"))


@lru_cache(4 * MOST_FIELDS)
def flagged_split(path: str) -> str | None:
    """Returns the kind of split that a flag such as `is_test` marks, or None if the field is not such a flag."""
    name = "".join(word for word in _last_words(path) if word not in _BEFORE_SPLIT)
    return split_kind(name) or split_kind(name.removeprefix("is"))


def split_by_flag(path: str, flag: bool) -> str:
    """Returns the kind of split that a row is in, given the value of a flag that `flagged_split` recognizes."""
    marked = flagged_split(path) or "test"
    if flag:
        return marked
    return "test" if marked == "train" else "train"
