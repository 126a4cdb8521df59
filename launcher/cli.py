"""The `shardrun` command."""

import errno
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from shardrun.trainer.reporting.console import showing_progress
from shardrun.trainer.util.errors import Exit, UserError
from shardrun.trainer.util.library_defaults import set_up_command

# Each command, in the order of --help, and its module under `commands`.
COMMANDS = {
    "train": "training",
    "plan": "planning",
    "submit": "cluster",
    "sweep": "sweeps",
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
    "cache": "cache",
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

# What a user's paths and disks can cause in any command.
_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space, or use another disk."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check its permissions, or use another path."),
    **dict.fromkeys((errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP), "Check the path."),
}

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


def _refuse(message: str) -> NoReturn:
    from shardrun.trainer.util.text_table import visible

    print(f"error: {visible(message)}", file=sys.stderr)
    sys.exit(Exit.REFUSED)


def main() -> None:
    """Run the command line. A `UserError` is printed without a traceback, and exits with status 2."""
    set_up_command()
    try:
        with showing_progress():
            app(prog_name="shardrun")
    except UserError as error:
        _refuse(str(error))
    except OSError as error:
        if error.errno not in _REMEDIES:
            raise
        place = f"{str(error.filename)[:200]}: " if error.filename else ""
        _refuse(f"{place}{error.strerror}. {_REMEDIES[error.errno]}")
