"""ROUGE and BLEU, from 0 to 100."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from shardrun.trainer.evaluation.metrics import Scored, f_score

ROUGE_NAMES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
# Scripts that are written without spaces count by character.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")


def _common_subsequence(reference: Sequence[str], candidate: Sequence[str]) -> list[int]:
    """The positions in `reference` of a longest common subsequence of the two."""
    table = [[0] * (len(candidate) + 1)]
    for word in reference:
        above, row = table[-1], [0]
        for column, other in enumerate(candidate):
            row.append(above[column] + 1 if word == other else max(above[column + 1], row[column]))
        table.append(row)
    positions, i, j = [], len(reference), len(candidate)
    while i and j:
        if reference[i - 1] == candidate[j - 1]:
            i, j = i - 1, j - 1
            positions.append(i)
        elif table[i][j - 1] > table[i - 1][j]:
            j -= 1
        else:
            i -= 1
    return positions


class Rouge:
    """The mean ROUGE F1, against each row's closest reference. On English it equals the rouge-score package's."""

    def __init__(self) -> None:
        from nltk.stem.porter import PorterStemmer

        self._stem = lru_cache(2**16)(PorterStemmer().stem)
        self._sums = dict.fromkeys(ROUGE_NAMES, 0.0)
        self._rows = 0

    def _words(self, text: str) -> list[str]:
        letters = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text.lower())
        words = _UNSPACED.sub(r" \g<0> ", letters).split()
        return [self._stem(word) if len(word) > 3 and word.isascii() else word for word in words]

    def _sentences(self, text: str) -> list[list[str]]:
        return [self._words(sentence) for sentence in re.split(r"\n|(?<=[.!?])\s+|(?<=。)", text)]

    def _pair(self, predicted: list[list[str]], gold: list[list[str]]) -> dict[str, float]:
        ours, theirs = ([word for sentence in text for word in sentence] for text in (predicted, gold))
        pairs = Counter(pairwise(ours)), Counter(pairwise(theirs))
        in_union = Counter(
            sentence[position]
            for sentence in gold
            for position in {at for other in predicted for at in _common_subsequence(sentence, other)}
        )
        return {
            "rouge1": f_score((Counter(ours) & Counter(theirs)).total(), len(ours), len(theirs)),
            "rouge2": f_score((pairs[0] & pairs[1]).total(), pairs[0].total(), pairs[1].total()),
            "rougeL": f_score(len(_common_subsequence(theirs, ours)), len(ours), len(theirs)),
            "rougeLsum": f_score((in_union & Counter(ours)).total(), len(ours), len(theirs)),
        }

    def add(self, scored: Scored) -> None:
        predicted = self._sentences(scored["prediction"])
        each = [self._pair(predicted, self._sentences(reference)) for reference in scored["references"]]
        self._rows += 1
        for name in self._sums:
            self._sums[name] += max(scores[name] for scores in each)

    def scores(self) -> dict[str, float]:
        return {name: 100 * total / self._rows for name, total in self._sums.items()}


class Bleu:
    """sacreBLEU's corpus score at its defaults."""

    def __init__(self) -> None:
        from sacrebleu import BLEU

        self._bleu = BLEU(effective_order=True)
        self._sums = [0] * 10

    def add(self, scored: Scored) -> None:
        row = self._bleu.sentence_score(scored["prediction"], scored["references"])
        counts = [*row.counts, *row.totals, row.sys_len, row.ref_len]
        self._sums = [total + count for total, count in zip(self._sums, counts, strict=True)]

    def scores(self) -> dict[str, float]:
        sums = self._sums
        return {
            "bleu": self._bleu.compute_bleu(sums[:4], sums[4:8], sums[8], sums[9], smooth_method="exp").score
        }
