"""Each class's scores and the confusion matrix, from a run's predictions file."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardrun.trainer.evaluation.class_scores import ClassCounts
from shardrun.trainer.evaluation.metrics import entities

_MOST_IN_MATRIX = 24


@dataclass(frozen=True)
class ClassReport:
    """How a classifier or a tagger did on each class."""

    scores: dict[str, dict[str, float]]
    """`precision`, `recall`, `f1` and `support` by class, the most frequent first. A tagger's are by entity type."""
    confusions: Counter[tuple[str, str]]
    """Counts by reference and prediction: of rows, or of a tagger's words. Empty for several labels in a row."""

    @property
    def matrix_classes(self) -> list[str]:
        """The classes to draw: all of them or, if there are many, those of the most frequent mistakes."""
        pairs = sorted(self.confusions, key=lambda pair: (pair[0] == pair[1], -self.confusions[pair], pair))
        return sorted(list(dict.fromkeys(name for pair in pairs for name in pair))[:_MOST_IN_MATRIX])

    @property
    def class_count(self) -> int:
        return len({name for pair in self.confusions for name in pair})

    def share(self, reference: str, prediction: str) -> float:
        """The fraction of the rows with this reference that got this prediction."""
        total = sum(count for (gold, _), count in self.confusions.items() if gold == reference)
        return self.confusions[reference, prediction] / max(total, 1)


def _add(row: dict[str, Any], counts: ClassCounts, confusions: Counter[tuple[str, str]]) -> None:
    prediction, reference = row["prediction"], row["reference"]
    if "words" in row:
        predicted, gold = set(entities(prediction)), set(entities(reference))
        counts.add(*([kind for kind, _, _ in side] for side in (predicted & gold, predicted, gold)))
        confusions.update(zip(reference, prediction, strict=True))
    elif isinstance(reference, list):
        counts.add(set(prediction) & set(reference), prediction, reference)
    elif isinstance(reference, str):
        counts.add({prediction} & {reference}, [prediction], [reference])
        confusions[reference, prediction] += 1


def class_report(predictions: Path) -> ClassReport | None:
    """Streams the file. None if it is absent or has no classes, as under regression."""
    counts, confusions = ClassCounts(), Counter[tuple[str, str]]()
    with suppress(FileNotFoundError), predictions.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # Its owner may have edited it.
                _add(json.loads(line), counts, confusions)
    scores = {
        name: {
            "precision": counts.correct[name] / max(counts.predicted[name], 1),
            "recall": counts.correct[name] / max(counts.gold[name], 1),
            "f1": counts.f1(name),
            "support": counts.gold[name],
        }
        for name in sorted({*counts.gold, *counts.predicted}, key=lambda name: (-counts.gold[name], name))
    }
    return ClassReport(scores, confusions) if scores else None
