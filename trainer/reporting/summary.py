"""Summaries of run folders in any state, and the differences between several runs."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from shardrun.trainer.config.job import Lora
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.config.traits import TASKS
from shardrun.trainer.reporting.classes import ClassReport, class_report
from shardrun.trainer.run.events import Event
from shardrun.trainer.run.files import read_json
from shardrun.trainer.run.folder import BASE_PREDICTIONS, RunFolder
from shardrun.trainer.util.secrets import HIDDEN, is_secret_name, without_secrets

_SAMPLES = 8
_RECENT_STEPS = 10
_NOT_SCORES = ("event", "step", "time")
_STAGES = {
    "data": "preparing data",
    "loading": "loading the model",
    "reference": "the reference model's pass",
    "trial": "trial batch",
    "eval": "evaluation",
    "test": "evaluation",
}


def is_number(value: Any) -> bool:
    """Return whether the value is a finite int or float, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class RunSummary:
    """Everything that a report shows about one run, as read from its folder."""

    name: str
    path: Path
    keys: dict[str, Any]
    """The job, by dotted key."""
    status: dict[str, Any]
    plan: Plan | None
    events: dict[str, list[Event]]
    results: dict[str, dict[str, Any]]
    """The scores of `final/`, by split."""
    samples: list[dict[str, Any]]
    classes: ClassReport | None = None

    def of(self, kind: str) -> list[Event]:
        """Return the events of one kind, in order."""
        return self.events.get(kind, [])

    @property
    def state(self) -> str:
        return self.status.get("state", "not started")

    @property
    def step(self) -> int:
        return self.of("step")[-1]["step"] if self.of("step") else self.status.get("step", 0)

    @property
    def restarts(self) -> list[int]:
        """The step that each restart resumed from."""
        return [event["step"] for event in self.of("start")[1:]]

    @property
    def scores(self) -> dict[str, float | None]:
        """The recent training loss and the final metrics or, before there are any, the latest evaluation's."""
        evaluations = sorted([*self.of("eval"), *self.of("mark")], key=lambda event: event["step"])
        splits = self.results or ({"eval": evaluations[-1]} if evaluations else {})
        scores: dict[str, float | None] = {}
        if recent := [e for e in self.of("step") if is_number(e.get("loss"))][-_RECENT_STEPS:]:
            total = sum(event["loss"] * event["labels"] for event in recent)
            scores["train.loss"] = total / sum(event["labels"] for event in recent)
        for split, values in splits.items():
            scores |= {f"{split}.{name}": value for name, value in values.items() if name not in _NOT_SCORES}
        return scores

    @property
    def tokens_per_second(self) -> float | None:
        seconds = sum(event["seconds"] for event in self.of("step"))
        return sum(event["tokens"] for event in self.of("step")) / seconds if seconds else None

    @property
    def measured_bytes(self) -> int | None:
        """The highest peak memory that the run recorded."""
        peaks = [event.get("peak_memory") for event in self.of("step")]
        peaks += [event.get("measured") for event in self.of("memory")]
        return max(filter(None, peaks), default=None)

    @property
    def seconds(self) -> dict[str, float]:
        """The seconds spent on each activity, over all starts, longest first."""
        spent: dict[str, float] = {}

        def add(name: str, seconds: float) -> None:
            spent[name] = spent.get(name, 0.0) + seconds

        for event in self.of("step"):
            data, ranks = event.get("data_wait_seconds", 0), event.get("rank_wait_seconds", 0)
            add("training", max(0.0, event["seconds"] - data - ranks))
            add("waiting for data", data)
            add("waiting for other ranks" if self.status.get("world_size") != 1 else "training", ranks)
        for event in self.of("stage"):
            add(_STAGES.get(event["name"]) or event["name"], event["seconds"])
        for event in self.of("save"):
            add("saving checkpoints", event["blocked_seconds"])
        return {name: value for name, value in sorted(spent.items(), key=lambda item: -item[1]) if value > 0}


def dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested dicts into (dotted key, value) pairs."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _hidden(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _hidden(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_hidden(inner, key) for inner in value]
    if isinstance(value, str):
        return HIDDEN if is_secret_name(key) else without_secrets(value, os.environ)
    return value


def public_values(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a job's values for others to read: without secrets, and without `slurm`, which describes a site."""
    return _hidden({key: value for key, value in values.items() if key != "slurm"})


def _keys(run: RunFolder) -> dict[str, Any]:
    """Return the run's job by dotted key, with hooks and sources in their shortest form."""
    job = run.read_job()
    values = job.to_dict()
    hooks = [hook.model_dump(mode="json", exclude_defaults=True) for hook in job.eval.hooks]
    values["eval"]["hooks"] = [hook["name"] if len(hook) == 1 else hook for hook in hooks]
    values = public_values(values)
    lora = values["lora"] or dict.fromkeys(Lora.model_fields)
    for split in ("train", "eval", "test"):
        sources = [
            {key: value for key, value in source.items() if value and (key, value) != ("weight", 1)}
            for source in values["data"][split]
        ]
        plain = [source["path"] if len(source) == 1 else source for source in sources]
        values["data"][split] = plain[0] if len(plain) == 1 and isinstance(plain[0], str) else plain
    return dict(dotted(values | {"lora": bool(values["lora"])})) | dict(dotted(lora, "lora."))


def _samples(file: Path) -> list[dict[str, Any]]:
    samples = []
    with suppress(OSError), file.open("rb") as lines:
        for line in islice(lines, _SAMPLES):
            with suppress(ValueError):  # A live run may be halfway through the line.
                samples.append(json.loads(line))
    return [sample for sample in samples if isinstance(sample, dict)]


def _samples_of(run: RunFolder) -> list[dict[str, Any]]:
    """Return the run's first predictions, with the base model's if known. `shardrun eval`'s are the fallback."""

    def first(own: str, model: str) -> list[dict[str, Any]]:
        return _samples(run.path / own) or _samples(
            run.evaluations_folder / f"{model}-on-eval/predictions.jsonl"
        )

    def place(sample: dict[str, Any]) -> str:
        return Path(str(sample.get("origin"))).name  # The data may have moved since the first step.

    samples = first("eval_predictions.jsonl", "final")
    for sample, base in zip(samples, first(BASE_PREDICTIONS, "base"), strict=False):
        if place(sample) == place(base):
            sample["base_prediction"] = base.get("prediction")
    return samples


def _names(runs: Sequence[RunFolder], names: list[str]) -> list[str]:
    """Make the names unique, by replacing duplicates with as much of the runs' paths as it takes."""
    for depth in range(1, max(len(run.path.parts) for run in runs) + 1):
        counts = Counter(names)
        names = [
            str(Path(*run.path.parts[-depth:])) if counts[name] > 1 else name
            for run, name in zip(runs, names, strict=True)
        ]
    return names


def summarize(
    runs: Sequence[RunFolder], statuses: Sequence[dict[str, Any]] | None = None
) -> list[RunSummary]:
    """Read each run's folder.

    `statuses` replace the status files, for a caller that has checked which runs are still alive.
    """
    all_keys = [_keys(run) for run in runs]
    names = _names(runs, [keys["name"] for keys in all_keys])
    summaries = []
    for index, run in enumerate(runs):
        # An error may quote an address or a command.
        status = _hidden(statuses[index] if statuses else run.read_status())
        events: dict[str, list[Event]] = {}
        for event in run.events():
            events.setdefault(event["event"], []).append(_hidden(event) if "message" in event else event)
        # A run that was made longer still has the results of its earlier end.
        splits = ("eval", "test") if status.get("state") == "finished" else ()
        results = {
            split: found for split in splits if (found := read_json(run.path / f"{split}_results.json"))
        }
        keys, plan, samples = all_keys[index], run.read_plan(), _samples_of(run)
        classes = (
            class_report(run.path / "eval_predictions.jsonl") if TASKS[keys["task"]].has_classes else None
        )
        summaries.append(
            RunSummary(names[index], run.path, keys, status, plan, events, results, samples, classes)
        )
    return summaries


def side_by_side(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Map each key of any row to its value in every row, with None where a row lacks it."""
    return {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}


def differing(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Like `side_by_side`, but only the keys whose values differ, and never `output` or `name`."""
    return {
        key: values
        for key, values in side_by_side(rows).items()
        if key not in ("output", "name") and any(value != values[0] for value in values)
    }


def comparison(summaries: Sequence[RunSummary]) -> dict[str, Any]:
    """Return what `shardrun report --json` prints."""
    keys = differing([summary.keys for summary in summaries])
    runs = [
        {
            "name": summary.name,
            "output": str(summary.path),
            "state": summary.state,
            "step": summary.step,
            "total_steps": summary.status.get("total_steps"),
            "keys": {key: summary.keys.get(key) for key in keys},
            "scores": summary.scores,
            "classes": summary.classes.scores if summary.classes else None,
            "tokens_per_second": summary.tokens_per_second,
            "seconds": summary.seconds,
            "memory": {
                "predicted": summary.plan.memory.peak if summary.plan else None,
                "measured": summary.measured_bytes,
            },
            "restarts": summary.restarts,
            "error": summary.status.get("error"),
        }
        for summary in summaries
    ]
    scores = differing([summary.scores for summary in summaries])
    return {"runs": runs, "differences": {"keys": keys, "scores": scores}}
