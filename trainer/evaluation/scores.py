"""Scores a split, and writes the predictions behind the scores."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np

from shardrun.trainer.data.examples import Split, examples_by_row, group_sources, read_group
from shardrun.trainer.evaluation.hooks import Hooks, sampling
from shardrun.trainer.evaluation.metrics import Metric, Scored
from shardrun.trainer.evaluation.predictor import Predictor, TextGenerator
from shardrun.trainer.evaluation.runner import Runner
from shardrun.trainer.objectives.base import Objective
from shardrun.trainer.run.files import discard_abandoned_drafts, replacing, to_json


def _means(
    sums: Mapping[str, np.ndarray],
    divisors: np.ndarray,
    sources: Sequence[str],
    objective: Objective,
    with_perplexity: bool,
) -> dict[str, float]:
    """The loss and the objective's metrics over the split, and for each source if there are several."""
    parts = {"": slice(None)}
    if len(sources) > 1:
        parts |= {f"/{name}": slice(index, index + 1) for index, name in enumerate(sources)}
    scores: dict[str, float] = {}
    for suffix, part in parts.items():
        if divisor := divisors[part].sum():
            means = {name: float(values[part].sum() / divisor) for name, values in sums.items()}
            scores |= {name + suffix: value for name, value in objective.summarize(means).items()}
            if with_perplexity:
                scores[f"perplexity{suffix}"] = math.exp(min(scores[f"loss{suffix}"], 700))
    return scores


@contextmanager
def _predictions_file(path: Path | None) -> Iterator[TextIO | None]:
    """Opens a file that replaces `path` once it is complete, unless nothing was written to it."""
    if path is None:
        yield None
        return
    discard_abandoned_drafts(path)
    with replacing(path) as draft:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            yield file
        if not draft.stat().st_size:
            draft.unlink()


def _record(rows: Sequence[Scored], metrics: Sequence[Metric], file: TextIO) -> None:
    for scored in rows:
        for metric in metrics:
            metric.add(scored)
        print(to_json({key: value for key, value in scored.items() if key != "row"}), file=file)


def score_split(runner: Runner, predictor: Predictor, split: Split, predictions: Path) -> dict[str, float]:
    """Scores every row once, and writes the predictions. A collective, with the same result on every rank."""
    job, ranks = predictor.job, runner.backend.ranks
    # Only rank 0 adds to the metrics.
    metrics = predictor.metrics()
    if job.eval.hooks and ranks.is_main:
        metrics.append(Hooks(job, runner.warn))
    if isinstance(predictor, TextGenerator) and metrics and ranks.is_main:
        predictor.check_lengths(split, runner.warn)
    starts, sources, predicted = split.group_starts, group_sources(split), 0
    divisors = np.zeros(len(split.source_names))
    sums = defaultdict[str, np.ndarray](lambda: np.zeros_like(divisors))
    with _predictions_file(predictions if ranks.is_main else None) as file:
        for indices in runner.rounds(split.rows[starts[:-1]], 1 + sampling(job)[0]):
            outputs = runner.outputs([read_group(split, index) for index in indices])
            for index, output in zip(indices, outputs, strict=True):
                divisors[sources[index]] += output.divisor
                for name, value in output.sums.items():
                    sums[name][sources[index]] += value
            if not (job.eval.hooks or metrics):
                continue
            examples = range(starts[indices.start], starts[indices.stop])
            logits = dict(zip(examples, (each for output in outputs for each in output.logits), strict=False))
            rows = list(examples_by_row(split, examples))
            found = predictor.predict_split(runner, split, rows, logits)
            with runner.unwatched():
                if file:
                    _record(found, metrics, file)
                ranks.barrier()
            predicted += len(found)
    with_perplexity = runner.objective.is_cross_entropy and "perplexity" in predictor.score_names
    scores = _means(sums, divisors, split.source_names, runner.objective, with_perplexity)
    if job.eval.hooks and not predicted:
        runner.warn("eval.hooks were not run: these rows are plain text, with no reply to generate.")
    with runner.unwatched():
        if predicted and ranks.is_main:
            for metric in metrics:
                scores |= metric.scores()
        return ranks.broadcast(scores | {"examples": len(np.unique(split.rows))})
