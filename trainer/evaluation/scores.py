"""The scores of a split, and the predictions behind them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TextIO

import numpy as np

from shardrun.trainer.config.run_folder import to_json
from shardrun.trainer.data.examples import Split
from shardrun.trainer.evaluation.generation import Request, generate
from shardrun.trainer.evaluation.hooks import Hooks, sampling
from shardrun.trainer.evaluation.runner import Output, Runner
from shardrun.trainer.evaluation.tallies import Scored
from shardrun.trainer.model.seeding import seed_for


def _loss_scores(split: Split, sums: np.ndarray, with_perplexity: bool) -> dict[str, float]:
    """The mean loss of a label, over the split and, in a mixture, over each source."""
    counts = np.bincount(split.sources, weights=split.label_counts, minlength=len(sums))
    parts = {"": (sums.sum(), counts.sum())}
    if len(sums) > 1:
        parts |= {f"/{name}": (sums[i], counts[i]) for i, name in enumerate(split.source_names)}
    scores = {}
    for suffix, (total, count) in parts.items():
        if count:
            scores[f"loss{suffix}"] = loss = float(total / count)
            if with_perplexity:
                scores[f"perplexity{suffix}"] = math.exp(min(loss, 700))
    return scores


def _generated(runner: Runner, split: Split, rows: list[list[int]]) -> list[Scored]:
    task, (samples, temperature) = runner.task, sampling(runner.task.job)
    scored, requests = [], []
    for *_, index in rows:  # Of a chat that was split, the last part holds the last reply.
        details = split.details(index)
        if (prompt := task.prompt_of(split[index], details)) is not None:
            references = details.get("references") or [details["reference"]]
            text = task.vocabulary.tokenizer.decode(prompt, skip_special_tokens=True)
            scored.append(
                {
                    "origin": split.origin(index),
                    "input": text,
                    "references": references,
                    "row": details["row"],
                }
            )
            seeds = (seed_for(task.job.train.seed, index, sample) for sample in range(samples))
            requests += [Request(prompt), *(Request(prompt, seed) for seed in seeds)]
    texts = generate(task, runner.backend, requests, runner.budget, temperature)
    for number, row in enumerate(scored):
        row["prediction"], *drawn = texts[number * (1 + samples) : (number + 1) * (1 + samples)]
        row |= {"samples": drawn} if drawn else {}
    return scored


def _predicted(
    runner: Runner, split: Split, rows: list[list[int]], outputs: dict[int, Output]
) -> list[Scored]:
    scored = []
    for row in rows if runner.backend.ranks.is_first else ():
        windows = [(split.details(index), outputs[index].logits) for index in row]
        shown = runner.task.shown(split[row[0]], windows[0][0])
        scored.append({"origin": split.origin(row[0]), **shown, **runner.task.answer(windows)})
    return scored


@contextmanager
def _predictions_file(path: Path | None) -> Iterator[TextIO | None]:
    """It takes the place of the one before only once it is complete."""
    if path is None:
        yield None
        return
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="replace") as file:
            yield file
        if partial.stat().st_size:
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def score_split(runner: Runner, split: Split, predictions: Path) -> dict[str, float]:
    """On every rank, with the same result on each. The first rank keeps the tallies."""
    task, ranks = runner.task, runner.backend.ranks
    hooked = bool(task.job.eval.hooks)
    tallies = [*task.tallies(), *([Hooks(task.job, runner.warn)] if hooked and ranks.is_first else [])]
    predicts = hooked or bool(tallies)
    sums, predicted = np.zeros(len(split.source_names)), 0
    with _predictions_file(predictions if ranks.is_first else None) as file:
        for indices in runner.rounds(split.rows, 1 + sampling(task.job)[0]):
            outputs = dict(zip(indices, runner.outputs([split[index] for index in indices]), strict=True))
            np.add.at(sums, split.sources[indices], [output.loss for output in outputs.values()])
            if not predicts:
                continue
            rows = [list(members) for _, members in groupby(indices, key=split.rows.__getitem__)]
            found = (
                _generated(runner, split, rows)
                if task.generates
                else _predicted(runner, split, rows, outputs)
            )
            with runner.unwatched():
                for scored in found if file else ():
                    for tally in tallies:
                        tally.add(scored)
                    print(to_json({key: value for key, value in scored.items() if key != "row"}), file=file)
                ranks.wait_for_all()
            predicted += len(found)
    scores = _loss_scores(split, sums, "perplexity" in task.score_names)
    if hooked and not predicted:
        runner.warn("eval.hooks were not run: these rows are plain text, with no reply to generate.")
    with runner.unwatched():
        for tally in tallies if predicted and ranks.is_first else ():
            scores |= tally.scores()
        return ranks.from_first(scores | {"examples": len(np.unique(split.rows))})
