"""The `shardrun` command."""

import gc
import sys
from importlib import import_module
from typing import Annotated

import typer

from shardrun.trainer.config.errors import Exit, UserError
from shardrun.trainer.library_defaults import set_library_defaults

# Each command, in the order of --help, and its module under `commands`.
COMMANDS = {
    "train": "training",
    "plan": "planning",
    "submit": "cluster",
    "data": "data",
    "status": "runs",
    "logs": "runs",
    "stop": "runs",
    "report": "reporting",
    "eval": "results",
    "predict": "results",
    "export": "results",
    "hardware": "planning",
    "doctor": "planning",
    "import": "importing",
    "schema": "schema",
}

HELP = """Fine-tune a Hugging Face model on the hardware at hand.

\b
Examples:
  shardrun train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl
  shardrun train job.yaml train.epochs=3
  shardrun plan job.yaml --hardware 8xa100-80gb
  shardrun submit job.yaml slurm.partition=gpu

Exit status: 0 done, 2 the job cannot work, 3 saved and stopped early, 1 anything else.
"""

app = typer.Typer(help=HELP, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"shardrun {version('shardrun')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


for _name, _module in COMMANDS.items():
    app.command(_name)(getattr(import_module(f"shardrun.launcher.commands.{_module}"), f"{_name}_command"))


def main() -> None:
    # At its default, the collector takes a third of the time of importing torch and transformers.
    gc.set_threshold(100_000)
    set_library_defaults()
    try:
        app(prog_name="shardrun")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(Exit.REFUSED)
