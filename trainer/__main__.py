"""What `accelerate launch -m shardrun.trainer JOB` starts on each rank."""

import argparse
import gc
import logging
import os
import sys
from contextlib import suppress

from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.run.disk import writing_to
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.logs import capture_output, logging_to
from shardrun.trainer.run.stopping import StopRequest
from shardrun.trainer.util.errors import Exit, UserError
from shardrun.trainer.util.library_defaults import exit_quickly, set_library_defaults


def main() -> int:
    parser = argparse.ArgumentParser(prog="accelerate launch -m shardrun.trainer", description=__doc__)
    parser.add_argument("job")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--stop-at-step", type=int)
    parser.add_argument("--score-at-stop", action="store_true", help="record a `mark` event at that step")
    arguments = parser.parse_intermixed_args()
    rank, errors = int(os.environ.get("RANK", 0)), sys.stderr
    try:
        job = load_job(arguments.job, arguments.overrides)
        run = RunFolder.of(job)
        stop = StopRequest(run, arguments.stop_at_step, arguments.score_at_stop)
        stop.listen()
        with writing_to(run.path, "Free some space, or set another `output`."):
            run.check_is_ours()
            screen, errors = capture_output(run.rank_log(rank))
        if rank == 0:
            with suppress(OSError):  # A closed terminal is no reason to lose a run.
                print("Importing the libraries", file=screen, flush=True)
        set_library_defaults()
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        # torch then puts large CPU tensors on huge pages, which takes most of a step's page faults away.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        # The libraries create millions of lasting objects, which the collector would scan again and again.
        # `resume_garbage_collection` turns it back on once they are imported.
        gc.disable()
        from shardrun.trainer.engine.rank import run_rank

        with logging_to(logging.StreamHandler(), level=logging.INFO):
            run_rank(job, stop, screen, errors)
    except UserError as error:
        if int(os.environ.get("LOCAL_RANK", 0)) == 0:  # Once on each node.
            print(f"error: {error}", file=errors)
        return Exit.REFUSED
    # Accelerate takes any other status for a crash. status.json tells stopped from finished.
    return Exit.DONE


if __name__ == "__main__":
    exit_quickly()
    sys.exit(main())
