"""The `import` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import JsonFlag, print_json


def import_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The other tool's YAML or JSON file.")],
    gpus: Annotated[
        int | None, typer.Option(min=1, help="How many GPUs it ran on, for the batch size. Default: 1.")
    ] = None,
    example_tokens: Annotated[
        int | None, typer.Option(min=1, help="If it packs examples: their mean length. Default: 512.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the job here. Default: print it.")
    ] = None,
    trainer: Annotated[
        str | None,
        typer.Option(
            help="For a TRL file: sft, dpo, kto, orpo, cpo, reward or gkd. Default: guessed from its keys."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a job from an axolotl, LLaMA-Factory or TRL file.

    \b
    shardrun import lora-8b.yml --gpus 8 --out job.yaml
    """
    from shardrun.launcher.importing.conversion import account_text, as_values, convert, job_text, write_job

    translation = convert(file, gpus, example_tokens, out, trainer)
    if out:
        write_job(translation, out)
    if as_json:
        print_json(as_values(translation))
    elif out:
        print(
            f"{account_text(translation)}\n\nWrote {' and '.join(map(str, [out, *translation.side_files]))}"
        )
    else:
        print(account_text(translation), end="\n\n", file=sys.stderr)
        print(job_text(translation), end="")
