"""Statistics and sample examples of a job's tokenized data: what `shardrun data --json` prints."""

from dataclasses import asdict
from typing import Any, cast

import numpy as np

from shardrun.trainer.batching.sampler import steps_per_epoch
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.examples import PreparedData, read_group
from shardrun.trainer.data.prepare.store import StoredSplit
from shardrun.trainer.data.row_encoder import TOO_LONG
from shardrun.trainer.resolving.job import resolve
from shardrun.trainer.resolving.spec import row_encoder

_MOST_BINS = 10
_SHOWN_PAIRS = 3
_NO_SPLIT = dict.fromkeys(("examples", "groups", "rows", "tokens", "labels", "truncated", "skipped"), 0)


def _histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    """Bin the lengths. Over a wide range the bins double in width, since a few examples are often far longer."""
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
    """Return one hash for each row, the sum of its examples' hashes."""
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


def _describe(split: StoredSplit, data: PreparedData) -> dict[str, Any]:
    summary, lengths = split.summary, split.lengths
    too_long = summary.set_aside.get(TOO_LONG)
    sources = [
        {
            "name": name,
            "shape": summary.formats[index],
            "weight": summary.source_weights[index],
            "examples": int(np.count_nonzero(split.sources == index)),
            "tokens": int(lengths[split.sources == index].sum()),
        }
        for index, name in enumerate(summary.source_names)
    ]
    described = {
        "examples": len(split),
        "groups": len(split.group_starts) - 1,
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
        counts = split.class_counts(len(data.label_names)).tolist()
        described["label_balance"] = dict(zip(data.label_names, counts, strict=True))
    if split is not data.train:
        train = cast(StoredSplit, data.train)
        described["also_in_train"] = _also_in(split, train, prompts=False)
        described["prompt_also_in_train"] = _also_in(split, train, prompts=True)
    return described


def inspect_data(job: Job, rows: int = 3) -> dict[str, Any]:
    """Prepare the job's data, and describe each split and the first `rows` training groups' examples.

    The prepared data is cached, so a run that follows reuses it.
    """
    resolved = resolve(job)
    job, data, facts = resolved.job, resolved.data, resolved.facts
    encoder = row_encoder(job, resolved.spec)
    splits = {"train": data.train, "eval": data.eval, "test": data.test}
    groups = [read_group(data.train, index) for index in range(min(rows, len(data.train.group_starts) - 1))]
    examples = [
        pair for group in groups for pair in zip(encoder.example_names(group), group.examples, strict=True)
    ]
    return {
        **{
            name: _describe(cast(StoredSplit, split), data) if split else _NO_SPLIT
            for name, split in splits.items()
        },
        "max_length": encoder.max_length,
        "examples_per_epoch": facts.examples_per_epoch,
        "steps_per_epoch": steps_per_epoch(job, facts.examples_per_epoch),
        "shared_prefix": {"tokens": facts.shared_prefix, "share": facts.shared_prefix / facts.mean_length},
        "label_names": list(data.label_names),
        "fingerprint": data.fingerprint,
        "fields": [asdict(use) for use in data.fields],
        "notices": list(data.notices),
        "rows": [
            {
                "input_ids": example.input_ids.tolist(),
                "labels": encoder.shown_labels(example),
                "origin": data.train.origin(index),
                "pieces": [piece._asdict() for piece in encoder.pieces(example, data.label_names)],
                **({"side": side} if side else {}),
            }
            for index, (side, example) in enumerate(examples)
        ],
    }
