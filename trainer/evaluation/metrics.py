"""Scores that are added up row by row, so that their memory does not grow with the rows."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

Scored = dict[str, Any]
"""One line of a predictions file: `prediction`, with `reference` or `references`, and what else the task adds."""


class Metric(Protocol):
    """Accumulates predictions one row at a time. `scores` is called once, after at least one `add`."""

    def add(self, scored: Scored) -> None: ...

    def scores(self) -> dict[str, float]: ...


def f_score(common: float, predicted: float, gold: float) -> float:
    """The F1 score, from the counts of correct, predicted and reference items."""
    return 2 * common / (predicted + gold) if common else 0.0


class ClassificationMetric:
    """Accuracy, and the support-weighted and macro-averaged F1, from 0 to 1."""

    def __init__(self) -> None:
        self._pairs = Counter[tuple[str, str]]()

    def add(self, scored: Scored) -> None:
        self._pairs[scored["reference"], scored["prediction"]] += 1

    def scores(self) -> dict[str, float]:
        from sklearn.metrics import accuracy_score, f1_score

        gold, predicted = zip(*self._pairs, strict=True)
        weights = {"sample_weight": list(self._pairs.values())}
        return {
            "accuracy": float(accuracy_score(gold, predicted, **weights)),
            "f1": float(f1_score(gold, predicted, average="weighted", zero_division=0, **weights)),
            "macro_f1": float(f1_score(gold, predicted, average="macro", zero_division=0, **weights)),
        }


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Finds the entities in a sentence's tags as CoNLL's scorer does: (type, first word, word after the last).

    A tag without a prefix, such as a part of speech, is an entity of one word.
    """
    found: list[tuple[str, int, int]] = []
    is_open = False
    for position, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if re.match("[BIESLU]-", tag) else ("S", tag)
        if tag in ("B", "I"):
            prefix, kind = tag, ""
        if tag != "O" and is_open and prefix in "IEL" and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], position + 1)
        elif tag != "O":
            found.append((kind, position, position + 1))
        is_open = tag != "O" and prefix in "BI"
    return found


class EntityMetric:
    """Precision, recall and F1 over whole entities, and accuracy over words, from 0 to 1."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def add(self, scored: Scored) -> None:
        tags = scored["prediction"], scored["reference"]
        predicted, gold = (set(entities(side)) for side in tags)
        right = sum(a == b for a, b in zip(*tags, strict=True))
        self._counts.update(common=len(predicted & gold), predicted=len(predicted), gold=len(gold))
        self._counts.update(right=right, words=len(tags[1]))

    def scores(self) -> dict[str, float]:
        counts = self._counts
        return {
            "precision": counts["common"] / max(counts["predicted"], 1),
            "recall": counts["common"] / max(counts["gold"], 1),
            "f1": f_score(counts["common"], counts["predicted"], counts["gold"]),
            "accuracy": counts["right"] / counts["words"],
        }


def _answer_words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


class SquadMetric:
    """SQuAD 2.0's exact match and F1, from 0 to 100. An empty prediction means that there is no answer."""

    def __init__(self) -> None:
        self._sums = {"": Counter[str](), "answerable_": Counter[str]()}

    def add(self, scored: Scored) -> None:
        words = _answer_words(scored["prediction"])
        golds = [gold for gold in map(_answer_words, scored["references"]) if gold] or [[]]
        exact = words in golds
        overlaps = (
            f_score((Counter(words) & Counter(gold)).total(), len(words), len(gold)) for gold in golds
        )
        values: dict[str, Any] = {"rows": 1, "exact_match": int(exact), "f1": 1 if exact else max(overlaps)}
        for prefix in self._sums if scored["references"] else [""]:
            self._sums[prefix].update(values)

    def scores(self) -> dict[str, float]:
        return {
            prefix + name: 100 * sums[name] / sums["rows"]
            for prefix, sums in self._sums.items()
            for name in ("exact_match", "f1")
            if sums["rows"]
        }
