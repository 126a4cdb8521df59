"""One rank's life: claim the run folder, train, finish, and say how it ended."""

import logging
import os
import socket
import time
import traceback
from contextlib import ExitStack, suppress
from typing import NoReturn, TextIO

from shardrun.trainer.checkpoint import folder as checkpoints
from shardrun.trainer.checkpoint.tensors import SaveError
from shardrun.trainer.config.errors import Exit, UserError
from shardrun.trainer.config.failure import Failure, clear_failure, report_failure
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.locks import take_lock
from shardrun.trainer.config.run_folder import RunFolder
from shardrun.trainer.config.units import parse_duration
from shardrun.trainer.finishing import Result, final_scores, write_final
from shardrun.trainer.loop import Diverged, train
from shardrun.trainer.memory_watch import is_out_of_memory, release_memory
from shardrun.trainer.ranks import Ranks
from shardrun.trainer.recorder import Recorder
from shardrun.trainer.report.page import write_report
from shardrun.trainer.session import Session
from shardrun.trainer.stopping import Stopped, StopRequest
from shardrun.trainer.watchdog import Watchdog

log = logging.getLogger(__name__)


def _claim(job: Job, ranks: Ranks, held: ExitStack) -> None:
    """A refusal here leaves the folder as it was: it may be another run's."""
    run, refusal = RunFolder.of(job), None
    try:
        if ranks.is_first:
            held.callback(take_lock(run, "ranks").release)
            if latest := checkpoints.latest_checkpoint(run):
                checkpoints.check_same_job(latest, checkpoints.read_state(latest), job)
            run.write_job(job)
            checkpoints.remove_leftovers(run)
            clear_failure(run)
            run.update_status(
                state="running", error=None, warning=None, host=socket.gethostname(), pid=os.getpid()
            )
    except UserError as error:
        refusal = str(error)
    if refusal := ranks.from_first(refusal):
        raise UserError(refusal)


def _failure_of(error: BaseException, rank: int, watchdog: Watchdog) -> Failure:
    if isinstance(error, UserError):
        return Failure(kind="refused", message=str(error))
    if isinstance(error, Diverged | SaveError):
        return Failure(kind="error", message=str(error))
    if is_out_of_memory(error):
        return Failure(
            kind="memory", message=f"Rank {rank} ran out of memory. {str(error).partition(chr(10))[0]}"
        )
    time.sleep(0.2)  # A broken connection can reach us before its killed owner is seen to be dead.
    text = "".join(traceback.format_exception(error, limit=-8)).rstrip()
    return watchdog.dead_peer() or Failure(kind="error", message=f"Rank {rank} failed:\n{text}")


def _train(
    job: Job, ranks: Ranks, recorder: Recorder, stop: StopRequest, watchdog: Watchdog
) -> Result | None:
    """None if the run stopped early."""
    session = Session(job, ranks, recorder, stop, watchdog)
    result = None
    with suppress(Stopped):
        result = final_scores(session) if train(session) else None
    session.feed.close()
    peak = int(ranks.gather_numbers(session.memory.peak_bytes()).max())
    recorder.event("memory", predicted=session.plan.memory.peak, measured=peak)
    recorder.status(step=session.step, peak_memory=peak, predicted_memory=session.plan.memory.peak)
    return result


def run_rank(job: Job, stop: StopRequest, screen: TextIO, errors: TextIO | None = None) -> Exit:
    """With `errors`, the rank owns its process: a failure is written there and ends it at once.

    Without, as in a debugger, nothing is timed and the exception reaches the caller.
    """
    run, ranks = RunFolder.of(job), Ranks()
    recorder = Recorder(job, ranks.is_first, screen)

    def end(failure: Failure) -> NoReturn:
        log.error(failure.message)
        if report_failure(run, failure):
            with suppress(OSError):
                print(f"\nerror: {failure.message}", file=errors, flush=True)
        watchdog.kill_suspended_peers()
        # An orderly exit would wait in the destructors of collectives that can never finish.
        os._exit(Exit.REFUSED if failure.kind == "refused" else Exit.FAILED)

    with ExitStack() as held:
        _claim(job, ranks, held)
        watchdog = Watchdog(run, ranks, parse_duration(job.execution.hang_timeout), end)
        held.callback(watchdog.stop)
        held.callback(recorder.close)
        if errors:
            watchdog.start()
        try:
            result = _train(job, ranks, recorder, stop, watchdog)
            watchdog.forget_peers()
            ranks.wait_for_all()
            if ranks.is_first:
                with watchdog.paused():
                    _conclude(run, result, recorder)
        except Exception as error:
            log.info("This rank is ending", exc_info=bool(errors))
            failure = _failure_of(error, ranks.rank, watchdog)
            if errors:
                end(failure)
            report_failure(run, failure)
            raise
    return Exit.DONE if result else Exit.STOPPED


def _conclude(run: RunFolder, result: Result | None, recorder: Recorder) -> None:
    if result:
        release_memory()
        write_final(run, result, recorder)
    state = "finished" if result else "stopped"
    recorder.event("end", state=state)
    recorder.close()
    run.stop_file.unlink(missing_ok=True)
    recorder.status(state=state, stage=None)
    try:
        write_report([run], run.path / "report.html")
    except Exception as error:  # The result is safe, and `shardrun report` can try again.
        log.exception("The report failed")
        recorder.say(f"warning: report.html could not be written: {error}")
    step = run.read_status()["step"]
    recorder.say(
        f"Finished. The result is in {run.final}"
        if result
        else f"Stopped at step {step}. Run again to resume."
    )
