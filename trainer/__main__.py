"""What `accelerate launch -m shardrun.trainer JOB` starts on each rank."""

import argparse
import gc
import logging
import os
import sys

from shardrun.trainer.config.errors import Exit, UserError
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.config.run_folder import RunFolder
from shardrun.trainer.library_defaults import set_library_defaults
from shardrun.trainer.logs import capture_output, logging_to
from shardrun.trainer.stopping import StopRequest


def main() -> int:
    parser = argparse.ArgumentParser(prog="accelerate launch -m shardrun.trainer", description=__doc__)
    parser.add_argument("job")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--stop-at-step", type=int)
    arguments = parser.parse_intermixed_args()
    rank, errors = int(os.environ.get("RANK", 0)), sys.stderr
    try:
        job = load_job(arguments.job, arguments.overrides)
        run = RunFolder.of(job)
        run.check_is_ours()
        stop = StopRequest(run, arguments.stop_at_step)
        stop.listen()
        screen, errors = capture_output(run.rank_log(rank))
        set_library_defaults()
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        # torch then puts large CPU tensors on huge pages, which takes most of a step's page faults away.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        # The libraries create millions of lasting objects, which the collector would scan again and again.
        # The session turns it back on once they are imported.
        gc.disable()
        from shardrun.trainer.rank import run_rank

        with logging_to(logging.StreamHandler(), level=logging.INFO):
            run_rank(job, stop, screen, errors)
    except UserError as error:
        if rank == 0:
            print(f"error: {error}", file=errors)
        return Exit.REFUSED
    # Accelerate takes any other status for a crash. status.json tells stopped from finished.
    return Exit.DONE


if __name__ == "__main__":
    sys.exit(main())
