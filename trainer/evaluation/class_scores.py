"""The scores of multi-label classification and of regression, and the counts behind each class's scores."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean

from shardrun.trainer.evaluation.metrics import Scored, f_score


class ClassCounts:
    """For each class, how often it was predicted, how often it was the reference, and how often both."""

    def __init__(self) -> None:
        self.correct, self.predicted, self.gold = Counter[str](), Counter[str](), Counter[str]()

    def add(self, correct: Collection[str], predicted: Collection[str], gold: Collection[str]) -> None:
        self.correct.update(correct)
        self.predicted.update(predicted)
        self.gold.update(gold)

    def f1(self, name: str) -> float:
        return f_score(self.correct[name], self.predicted[name], self.gold[name])


class MultiLabelMetric:
    """Micro and macro F1, from 0 to 1. A class of the model's that never occurs counts as 0 in the macro mean."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._counts = names, ClassCounts()

    def add(self, scored: Scored) -> None:
        predicted, gold = set(scored["prediction"]), set(scored["reference"])
        self._counts.add(predicted & gold, predicted, gold)

    def scores(self) -> dict[str, float]:
        counts = self._counts
        return {
            "micro_f1": f_score(counts.correct.total(), counts.predicted.total(), counts.gold.total()),
            "macro_f1": fmean(map(counts.f1, {*self._names, *counts.gold})),
        }


class RegressionMetric:
    """Pearson's and Spearman's correlation, and the mean squared error. Ranking needs all rows in memory."""

    def __init__(self) -> None:
        self._predicted, self._gold = list[float](), list[float]()

    def add(self, scored: Scored) -> None:
        self._predicted.append(scored["prediction"])
        self._gold.append(scored["reference"])

    def scores(self) -> dict[str, float]:
        from scipy.stats import pearsonr, spearmanr

        sides = self._predicted, self._gold
        both_vary = all(len(set(side)) > 1 for side in sides)
        return {
            "pearson": float(pearsonr(*sides).statistic) if both_vary else math.nan,
            "spearman": float(spearmanr(*sides).statistic) if both_vary else math.nan,
            "mse": fmean((predicted - gold) ** 2 for predicted, gold in zip(*sides, strict=True)),
        }
