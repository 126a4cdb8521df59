"""The `data` command."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import (
    DataOption,
    JobWords,
    JsonFlag,
    ModelOption,
    job_from,
    print_json,
)
from shardrun.trainer.run.progress import activity


def data_command(
    words: JobWords = None,
    model: ModelOption = None,
    data: DataOption = None,
    rows: Annotated[int, typer.Option("--rows", min=0, help="How many training examples to show.")] = 3,
    as_json: JsonFlag = False,
) -> None:
    """Show what will be trained on: tokens, labels, lengths, and rows set aside.

    \b
    shardrun data --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl
    shardrun data job.yaml data.max_length=512 --rows 10
    """
    job = job_from(words, model, data)
    # Some libraries log to standard output as they are imported.
    with activity("Preparing the data"), redirect_stdout(sys.stderr):
        from shardrun.launcher.diagnostics.data_display import print_data
        from shardrun.launcher.diagnostics.data_inspection import inspect_data

        found = inspect_data(job, rows)
    if as_json:
        print_json(found)
    else:
        print_data(found)
