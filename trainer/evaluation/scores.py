"""The scores of a split."""

import math
from pathlib import Path

import numpy as np

from shardrun.trainer.data.examples import Split
from shardrun.trainer.evaluation.runner import Runner


def loss_scores(runner: Runner, split: Split) -> dict[str, float]:
    """The mean loss of a label, over the split and, in a mixture, over each source."""
    sources = len(split.source_names)
    sums = np.zeros(sources)
    for indices in runner.rounds(len(split)):
        for members, losses in runner.apply(runner.task.loss, split, indices):
            np.add.at(sums, split.sources[members], losses.per_example.cpu().numpy())
    sums = runner.backend.ranks.gather_numbers(*sums).sum(dim=0).numpy()
    counts = np.bincount(split.sources, weights=split.label_counts, minlength=sources)
    parts = {"": (sums.sum(), counts.sum())}
    if sources > 1:
        parts |= {f"/{name}": (sums[i], counts[i]) for i, name in enumerate(split.source_names)}
    scores = {}
    for suffix, (total, count) in parts.items():
        if count:
            scores[f"loss{suffix}"] = loss = float(total / count)
            if runner.task.job.task == "causal-lm":
                scores[f"perplexity{suffix}"] = math.exp(min(loss, 700))
    return scores


def score_split(runner: Runner, split: Split, predictions: Path) -> dict[str, float]:
    """On every rank, with the same result on each."""
    return loss_scores(runner, split) | {"examples": len(np.unique(split.rows))}
