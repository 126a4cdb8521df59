"""The combinations that a sweep's overrides ask for, and the job of each."""

import json
import math
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from shardrun.trainer.config.identity import job_fingerprint
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import (
    FREE_TEXT,
    JobSource,
    Overrides,
    default_output,
    dotted_keys,
    load_job,
    parsed_overrides,
)
from shardrun.trainer.run.cache import digest
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.yaml_text import parse_yaml

MOST_RUNS = 1000
_NOT_SWEPT = ("output", "name", "eval.best", "eval.greater_is_better")


@dataclass(frozen=True)
class Grid:
    """A sweep's folder, and for each of its runs the swept keys' values and the whole job."""

    output: Path
    overrides: list[dict[str, Any]]
    jobs: list[Job]

    def title(self, index: int) -> str:
        """Return a run's folder name and swept values, for messages."""
        return f"{run_name(index)} ({as_words(self.overrides[index])})"


def run_name(index: int) -> str:
    return f"run-{index + 1}"


def as_words(overrides: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in overrides.items())


def as_text(value: Any) -> str:
    return " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _admits_list(annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    return origin in (list, tuple) or (
        origin is not dict and any(map(_admits_list, typing.get_args(annotation)))
    )


def _takes_list(key: str) -> bool:
    """Return whether a single value of the key can be a list, as with `lora.targets` or `data.columns.prompt`."""
    fields = dict(dotted_keys())
    if key in fields:
        return _admits_list(fields[key].annotation)
    return ".columns." in key


def _choices(key: str, value: Any) -> list[Any] | None:
    """Return the values to try for a key, or None if `value` is an ordinary override."""
    if key in FREE_TEXT and isinstance(value, str) and value.startswith("[") and "," in value:
        with suppress(UserError):  # Then it is a text that begins with a bracket.
            value = parse_yaml(value, key)
    if not isinstance(value, list | tuple):
        return None
    if _takes_list(key) and not any(isinstance(each, list | tuple) for each in value):
        return None
    if key in _NOT_SWEPT:
        raise UserError(f"{key} must be the same for all of a sweep's runs. Give it one value.")
    if not value:
        raise UserError(f"{key}=[] leaves nothing to try. List its values, as in {key}=[A,B].")
    if twice := [each for at, each in enumerate(value) if each in value[:at]]:
        raise UserError(f"{key} lists {as_text(twice[0])} twice. Remove one.")
    return list(value)


def _combinations(given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    swept = {key: choices for key, value in given.items() if (choices := _choices(key, value))}
    if not swept:
        raise UserError(
            "Nothing is swept. List a key's values, without spaces, as in train.learning_rate=[1e-5,1e-4,1e-3]. "
            "A key that takes a list needs a list of lists, as in lora.targets=[[q_proj],[q_proj,v_proj]]."
        )
    if (count := math.prod(map(len, swept.values()))) > MOST_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep has at most {MOST_RUNS:,}. List fewer values.")
    return (dict(zip(swept, values, strict=True)) for values in product(*swept.values()))


def load_grid(
    file: JobSource, overrides: Overrides, model: str | None = None, data: str | None = None
) -> Grid:
    """Load and validate every combination's job, or raise `UserError`. The arguments are those of `load_job`."""
    given = dict(parsed_overrides(overrides))
    combinations = list(_combinations(given))
    jobs = [load_job(file, given | values, model=model, data=data) for values in combinations]
    plain = json.loads(json.dumps(combinations, default=str))
    first, output = jobs[0], Path(jobs[0].output)
    if first.output == default_output(first):
        identity = digest([job_fingerprint(first), first.train.epochs, first.train.max_steps, plain])
        output = output.with_name(f"sweep_{first.task}_{identity[:8]}")
    name = output.name if first.name == Path(first.output).name else first.name
    placed = [
        job.updated({"output": str(output / run_name(index)), "name": f"{name}-{index + 1}"})
        for index, job in enumerate(jobs)
    ]
    return Grid(output, plain, placed)
