"""The `sweep` command."""

from typing import Annotated

import typer

from shardrun.launcher.commands.arguments import DataOption, JsonFlag, ModelOption, print_json, split_words
from shardrun.trainer.util.errors import Exit

_EXITS = {"stopped": Exit.STOPPED, "failed": Exit.FAILED}


def sweep_command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[JOB] KEY=[A,B,...]...", help="A job file, the values to try, and other overrides."
        ),
    ] = None,
    model: ModelOption = None,
    data: DataOption = None,
    train_all: Annotated[bool, typer.Option("--all", help="Stop no run early.")] = False,
    on_slurm: Annotated[
        bool | None,
        typer.Option(
            "--submit/--local",
            help="Queue the runs on Slurm, or train here. Default: Slurm, if slurm.partition is set on a login node.",
            show_default=False,
        ),
    ] = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Delete the sweep's runs and begin again.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train every combination of values, and stop the poor ones early. Run it again to resume.

    \b
    shardrun sweep job.yaml train.learning_rate=[1e-5,1e-4,1e-3] lora.r=[8,32]
    shardrun sweep job.yaml lora.targets=[[q_proj,v_proj],[all-linear]] slurm.partition=gpu
    """
    from shardrun.launcher.sweeps.grid import load_grid

    grid = load_grid(*split_words(words), model, data)

    from shardrun.launcher.sweeps.folder import SweepFolder
    from shardrun.launcher.sweeps.status import describe_sweep
    from shardrun.launcher.sweeps.sweeping import run_sweep

    status = run_sweep(grid, stops_early=not train_all, restart=restart, on_slurm=on_slurm)
    if as_json:
        print_json(status)
    else:
        print(describe_sweep(SweepFolder(grid.output), status))
    raise typer.Exit(_EXITS.get(status["state"], Exit.DONE))
