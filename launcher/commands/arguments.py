"""The arguments that several commands share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from shardrun.trainer.config.job import Job

JobWords = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[JOB] [KEY=VALUE]...", help="A YAML or JSON job file, then overrides of its keys."
    ),
]
ModelOption = Annotated[str | None, typer.Option("--model", help="Sets model.name: a Hub id or a folder.")]
DataOption = Annotated[str | None, typer.Option("--data", help="Sets data.train: a file, folder or Hub id.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
RestartFlag = Annotated[bool, typer.Option("--restart", help="Delete the folder's run and begin again.")]
FromOption = Annotated[
    Path | None, typer.Option("--from", metavar="CHECKPOINT", help="Resume from this checkpoint.")
]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]


def split_words(words: list[str] | None) -> tuple[str | None, list[str]]:
    """Split the positional arguments into the job file, if one is given, and the overrides."""
    words = words or []
    # Unlike `Path.is_file`, this says no for an override that is too long to be a file's name.
    if words and ("=" not in words[0] or os.path.isfile(words[0])):  # noqa: PTH113
        return words[0], words[1:]
    return None, words


def job_from(words: list[str] | None, model: str | None, data: str | None) -> Job:
    from shardrun.trainer.config.job_file import load_job

    return load_job(*split_words(words), model=model, data=data)


def print_json(values: Any) -> None:
    from shardrun.trainer.run.files import to_json

    print(to_json(values, indent=2))
