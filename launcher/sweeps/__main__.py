"""What Slurm runs between a sweep's rounds. Queued jobs name this module, so its name and argument must not change."""

import sys
from pathlib import Path

from shardrun.launcher.sweeps.folder import SweepFolder
from shardrun.launcher.sweeps.on_slurm import advance
from shardrun.trainer.util.errors import Exit, UserError
from shardrun.trainer.util.library_defaults import set_up_command


def main(folder: str) -> int:
    sweep = SweepFolder(Path(folder))
    with sweep.lock():
        try:
            advance(sweep)
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            sweep.update(error=f"The next round could not be queued. {error}")
            return Exit.FAILED
    return Exit.DONE


if __name__ == "__main__":
    set_up_command()
    sys.exit(main(*sys.argv[1:]))
