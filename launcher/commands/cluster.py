"""The `submit` command."""

from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import (
    DataOption,
    FromOption,
    JobWords,
    JsonFlag,
    ModelOption,
    RestartFlag,
    job_from,
    print_json,
    split_words,
)


def submit_command(
    words: JobWords = None,
    model: ModelOption = None,
    data: DataOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Write job.sbatch and have Slurm check it. Queue nothing.")
    ] = False,
    hardware: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="The partition's GPU, where Slurm does not name a known one."),
    ] = None,
    restart: RestartFlag = False,
    checkpoint: FromOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Plan for a Slurm partition and queue the job. It requeues itself until it is done.

    \b
    shardrun submit job.yaml slurm.partition=gpu
    shardrun submit job.yaml slurm.partition=gpu slurm.gpus=16 slurm.account=lab --dry-run
    """
    from shardrun.launcher.cluster.submitting import submit
    from shardrun.launcher.hardware import load_hardware
    from shardrun.launcher.planning.dry_run import load_job_for_plan

    job = load_job_for_plan(*split_words(words), model, data) if dry_run else job_from(words, model, data)
    named = load_hardware(hardware) if hardware else None
    submission = submit(job, dry_run=dry_run, hardware=named, restart=restart, start=checkpoint)
    if as_json:
        print_json(submission.to_dict())
    else:
        print(submission.describe())
