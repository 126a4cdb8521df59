"""The commands that look at a run or stop it: `status`, `logs` and `stop`."""

from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import JsonFlag, RunArgument, print_json


def status_command(run: RunArgument, as_json: JsonFlag = False) -> None:
    """Show a run's state and progress."""
    from shardrun.launcher.watching import current_status, describe_status
    from shardrun.trainer.config.run_folder import RunFolder

    folder = RunFolder.open(run)
    status = current_status(folder)
    if as_json:
        print_json(status)
    else:
        print(describe_status(folder, status))


def logs_command(
    run: RunArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    rank: Annotated[int, typer.Option(min=0, help="Whose log to print.")] = 0,
) -> None:
    """Print a run's log."""
    from shardrun.launcher.watching import print_log
    from shardrun.trainer.config.run_folder import RunFolder

    print_log(RunFolder.open(run), rank, follow)


def stop_command(
    run: RunArgument,
    wait: Annotated[bool, typer.Option(help="Wait until the run has saved and ended.")] = True,
) -> None:
    """Save a run at the end of its step, and end it."""
    from shardrun.launcher.watching import describe_status, stop_run
    from shardrun.trainer.config.run_folder import RunFolder

    folder = RunFolder.open(run)
    print(describe_status(folder, stop_run(folder, wait)))
