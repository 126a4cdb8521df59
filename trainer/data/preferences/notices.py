"""Warnings about preference data as a whole, worked out from its prepared examples."""

import numpy as np

from shardrun.trainer.data.examples import Split

_FEWEST_PAIRS = 20
_NEARLY_ALWAYS = 0.85
# KTO's authors advise that the good rows weigh between 1 and 4/3 times as much as the bad ones, in all.
_MOST_IMBALANCE = 1.5


def length_notices(split: Split) -> list[str]:
    """Warns if the best reply is nearly always longer than the worst, or nearly always shorter."""
    starts = split.group_starts
    longer_by = split.lengths[starts[:-1]] - split.lengths[starts[1:] - 1]
    for word, share in (("longer", np.mean(longer_by > 0)), ("shorter", np.mean(longer_by < 0))):
        if len(longer_by) >= _FEWEST_PAIRS and share >= _NEARLY_ALWAYS:
            return [
                f"train: the chosen reply is the {word} one in {share:.0%} of the rows, so the model may learn "
                f"only to prefer {word} replies. Add rows where it is not."
            ]
    return []


def balance_notices(split: Split, desirable_weight: float, undesirable_weight: float) -> list[str]:
    """Warns if the total weights of the good and the bad rows are far apart."""
    good = sum(split.details(index)["columns"]["desirable"] for index in range(len(split)))
    bad = len(split) - good
    if not good or not bad:
        return [f"train: every label is {str(bool(good)).lower()}. Add rows of the other kind."]
    ratio = good * desirable_weight / (bad * undesirable_weight)
    if 1 / _MOST_IMBALANCE <= ratio <= _MOST_IMBALANCE:
        return []
    key = "undesirable" if ratio > 1 else "desirable"
    weight = undesirable_weight * ratio if ratio > 1 else desirable_weight / ratio
    return [
        f"train: {good:,} rows are desirable and {bad:,} are not. To weigh both kinds equally, "
        f"set objective.{key}_weight={weight:.3g}."
    ]
