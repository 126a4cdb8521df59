"""The `train` command."""

from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import (
    DataOption,
    FromOption,
    JobWords,
    ModelOption,
    RestartFlag,
    job_from,
)


def train_command(
    words: JobWords = None,
    model: ModelOption = None,
    data: DataOption = None,
    debug: Annotated[
        bool,
        typer.Option("--debug", help="Run a few verbose steps in this process, in a separate folder."),
    ] = False,
    stop_at_step: Annotated[int | None, typer.Option(min=1, help="Save and stop after this step.")] = None,
    restart: RestartFlag = False,
    checkpoint: FromOption = None,
) -> None:
    """Check, plan, train, evaluate and export. Run the same command again to resume.

    \b
    shardrun train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl
    shardrun train job.yaml train.epochs=3 lora.r=32
    """
    from shardrun.launcher.cluster.allocation import current_site
    from shardrun.launcher.runs.training import debug_job, run_training

    job = job_from(words, model, data)
    if debug:
        job = debug_job(job, words or [], stop_at_step)
    raise typer.Exit(
        run_training(
            job,
            current_site(debug),
            debug=debug,
            stop_at_step=stop_at_step,
            restart=restart,
            start=checkpoint,
        )
    )
