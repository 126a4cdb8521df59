"""The commands that look at a run or stop it: `status`, `logs` and `stop`."""

from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import JsonFlag, RunArgument, print_json


def status_command(run: RunArgument, as_json: JsonFlag = False) -> None:
    """Show a run's or a sweep's state and progress."""
    from shardrun.launcher.runs.status import current_status, describe_status
    from shardrun.launcher.sweeps.folder import SweepFolder
    from shardrun.launcher.sweeps.status import describe_sweep, sweep_status
    from shardrun.trainer.run.folder import RunFolder

    if sweep := SweepFolder.at(run):
        status = sweep_status(sweep)
        return print_json(status) if as_json else print(describe_sweep(sweep, status))
    folder = RunFolder.open(run)
    status = current_status(folder)
    return print_json(status) if as_json else print(describe_status(folder, status))


def logs_command(
    run: RunArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    rank: Annotated[int, typer.Option(min=0, help="The rank whose log to print.")] = 0,
) -> None:
    """Print a run's log."""
    from shardrun.launcher.runs.status import print_log
    from shardrun.trainer.run.folder import RunFolder

    print_log(RunFolder.open(run), rank, follow)


def stop_command(
    run: RunArgument,
    wait: Annotated[bool, typer.Option(help="Wait until the run has saved and ended.")] = True,
) -> None:
    """Save a run at the end of its current step, and stop it. For a sweep, stop all its runs."""
    from shardrun.launcher.runs.status import describe_status, stop_run
    from shardrun.launcher.sweeps.folder import SweepFolder
    from shardrun.launcher.sweeps.status import describe_sweep, stop_sweep
    from shardrun.trainer.run.disk import writing_to
    from shardrun.trainer.run.folder import RunFolder

    remedy = "Send the run's process TERM instead, or use `scancel` on its Slurm job."
    if sweep := SweepFolder.at(run):
        with writing_to(sweep.stop_file, remedy):
            print(describe_sweep(sweep, stop_sweep(sweep, wait)))
        return
    folder = RunFolder.open(run)
    with writing_to(folder.stop_file, remedy):
        status = stop_run(folder, wait)
    print(describe_status(folder, status))
