"""What a job will train on, as plain values: what `shardrun data --json` prints."""

from typing import Any, cast

import numpy as np

from shardrun.trainer.config.job import Job
from shardrun.trainer.data.encoding import TOO_LONG
from shardrun.trainer.data.examples import IGNORED, PreparedData
from shardrun.trainer.data.facts import data_facts
from shardrun.trainer.data.prepare import prepare_data
from shardrun.trainer.data.store import StoredSplit
from shardrun.trainer.tasks import load_task

_MOST_BINS = 10
_SHOWN_PAIRS = 3
_COUNTED_AT_ONCE = 2**22
_NO_SPLIT = dict.fromkeys(("examples", "rows", "tokens", "labels", "truncated", "skipped"), 0)


def _histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    """Bins that double in width, since a few examples are often far longer than the rest."""
    low, high = int(lengths.min()), int(lengths.max())
    if high >= 8 * low:
        edges = [low, *(2**power + 1 for power in range(low.bit_length(), (high - 1).bit_length())), high + 1]
    else:
        edges = np.unique(np.linspace(low, high + 1, _MOST_BINS + 1).round().astype(int)).tolist()
    counts, _ = np.histogram(lengths, edges)
    return [
        {"from": a, "to": b - 1, "examples": int(n)}
        for a, b, n in zip(edges, edges[1:], counts, strict=False)
    ]


def _row_starts(split: StoredSplit) -> np.ndarray:
    return np.flatnonzero(np.diff(split.rows, prepend=-1))


def _row_digests(split: StoredSplit, prompts: bool = False) -> np.ndarray:
    """One number for each row, from all of its examples."""
    return np.add.reduceat(split.prompt_digests if prompts else split.digests, _row_starts(split))


def _pairs(split: StoredSplit, rows: np.ndarray, other: StoredSplit, twins: np.ndarray) -> dict[str, Any]:
    shown = zip(
        _row_starts(split)[rows[:_SHOWN_PAIRS]], _row_starts(other)[twins[:_SHOWN_PAIRS]], strict=True
    )
    return {"rows": len(rows), "first": [[split.origin(row), other.origin(twin)] for row, twin in shown]}


def _duplicates(split: StoredSplit) -> dict[str, Any]:
    _, first, group = np.unique(_row_digests(split), return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first[group] != np.arange(len(group)))
    return _pairs(split, repeats, split, first[group[repeats]])


def _also_in(split: StoredSplit, train: StoredSplit, prompts: bool) -> dict[str, Any]:
    known, first = np.unique(_row_digests(train, prompts), return_index=True)
    own = _row_digests(split, prompts)
    places = np.minimum(np.searchsorted(known, own), len(known) - 1)
    rows = np.flatnonzero(known[places] == own)
    return _pairs(split, rows, train, first[places[rows]])


def _balance(split: StoredSplit, names: list[str]) -> dict[str, int]:
    counts = np.zeros(len(names), np.int64)
    for start in range(0, len(split.all_labels), _COUNTED_AT_ONCE):
        labels = split.all_labels[start : start + _COUNTED_AT_ONCE]
        counts += np.bincount(labels[labels != IGNORED], minlength=len(names))
    return dict(zip(names, counts.tolist(), strict=True))


def _describe(split: StoredSplit, data: PreparedData) -> dict[str, Any]:
    summary, lengths = split.summary, split.lengths
    too_long = summary.set_aside.get(TOO_LONG)
    sources = [
        {
            "name": name,
            "shape": summary.shapes[index],
            "weight": summary.source_weights[index],
            "examples": int(np.count_nonzero(split.sources == index)),
            "tokens": int(lengths[split.sources == index].sum()),
        }
        for index, name in enumerate(summary.source_names)
    ]
    described = {
        "examples": len(split),
        "rows": len(_row_starts(split)),
        "tokens": int(lengths.sum()),
        "labels": int(split.label_counts.sum()),
        "truncated": summary.cut.rows if summary.cut else 0,
        "skipped": sum(tally.rows for tally in summary.set_aside.values()),
        "skipped_as_too_long": too_long.rows if too_long else 0,
        "lengths": {
            "shortest": int(lengths.min()),
            "median": int(np.median(lengths)),
            "p95": int(np.percentile(lengths, 95)),
            "longest": int(lengths.max()),
        },
        "histogram": _histogram(lengths),
        "sources": sources,
        "duplicates": _duplicates(split),
    }
    if data.label_names:
        described["label_balance"] = _balance(split, list(data.label_names))
    if split is not data.train:
        train = cast(StoredSplit, data.train)
        described["also_in_train"] = _also_in(split, train, prompts=False)
        described["prompt_also_in_train"] = _also_in(split, train, prompts=True)
    return described


def inspect_data(job: Job, rows: int = 3) -> dict[str, Any]:
    """Prepares the job's data, so a run that follows finds it in the cache."""
    task = load_task(job)
    encoding = task.encoding()
    data = prepare_data(job, encoding)
    task.configure(data.label_names)
    facts = data_facts(job, data)
    splits = {"train": data.train, "eval": data.eval, "test": data.test}
    examples = [data.train[index] for index in range(min(rows, len(data.train)))]
    return {
        **{
            name: _describe(cast(StoredSplit, split), data) if split else _NO_SPLIT
            for name, split in splits.items()
        },
        "max_length": encoding.max_length,
        "examples_per_epoch": facts.examples_per_epoch,
        "steps_per_epoch": -(-facts.examples_per_epoch // job.train.global_batch_size),
        "shared_prefix": {"tokens": facts.shared_prefix, "share": facts.shared_prefix / facts.mean_length},
        "label_names": list(data.label_names),
        "fingerprint": data.fingerprint,
        "notices": list(data.notices),
        "rows": [
            {
                "input_ids": example.input_ids.tolist(),
                "labels": example.labels.tolist(),
                "origin": data.train.origin(index),
                "pieces": [piece._asdict() for piece in task.pieces(example)],
            }
            for index, example in enumerate(examples)
        ],
    }
