"""The entry point of one rank: it claims the run folder, trains, finishes, and records how the run ended."""

import logging
import os
import socket
import time
import traceback
from contextlib import ExitStack, suppress
from typing import NoReturn, TextIO

import transformers

from shardrun.trainer.checkpoint import folder as checkpoints
from shardrun.trainer.checkpoint.draft import SaveError
from shardrun.trainer.checkpoint.retention import remove_leftovers
from shardrun.trainer.checkpoint.run_identity import check_same_job
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.launch_environment import LAUNCHER_PID
from shardrun.trainer.distributed.device_check import planned_device
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.distributed.watchdog import Watchdog
from shardrun.trainer.engine.finishing import FinalScores, final_scores, write_final
from shardrun.trainer.engine.loop import Diverged, train
from shardrun.trainer.engine.setup import set_up
from shardrun.trainer.engine.state import RankContext
from shardrun.trainer.planning.memory.watch import is_out_of_memory, release_memory
from shardrun.trainer.reporting.page import write_report
from shardrun.trainer.reporting.recorder import Recorder
from shardrun.trainer.run.disk import disk_problem, refused_path
from shardrun.trainer.run.failure import Failure, clear_failure, release_reserve, report_failure, unwritable
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.locks import take_lock
from shardrun.trainer.run.progress import watching
from shardrun.trainer.run.stopping import Stopped, StopRequest
from shardrun.trainer.util.errors import BackendError, Exit, UserError
from shardrun.trainer.util.text_table import visible
from shardrun.trainer.util.units import parse_duration

# Nodes can differ by this much in importing the libraries, however short execution.hang_timeout is.
_LEAST_JOIN_SECONDS = 120

log = logging.getLogger(__name__)


def _join(job: Job) -> Ranks:
    run, seconds = RunFolder.of(job), parse_duration(job.execution.hang_timeout)
    try:
        return Ranks(planned_device(run), max(seconds, _LEAST_JOIN_SECONDS))
    except UserError as error:
        log.error(error)
        # A launcher has locked the folder for its ranks. Without one, the folder may be another run's.
        if LAUNCHER_PID in os.environ:
            report_failure(run, Failure(kind="refused", message=str(error)))
        raise


def _claim(job: Job, ranks: Ranks, held: ExitStack) -> None:
    """Locks the run folder on rank 0 and marks the run as running. A collective.

    If that is refused, every rank raises and the folder is left as it was, since it may be another run's.
    """
    run, refusal = RunFolder.of(job), None
    try:
        if ranks.is_main:
            held.callback(take_lock(run, "ranks").release)
            if latest := checkpoints.latest_checkpoint(run):
                check_same_job(latest, checkpoints.read_state(latest), job)
            run.write_job(job)
            remove_leftovers(run)
            clear_failure(run)
            run.update_status(
                state="running", error=None, warning=None, host=socket.gethostname(), pid=os.getpid()
            )
    except UserError as error:
        refusal = str(error)
    except OSError as error:
        refusal = unwritable(run.path, disk_problem(error) or str(error)).message
    if refusal := ranks.broadcast(refusal):
        raise UserError(refusal)


def _failure_of(error: BaseException, run: RunFolder, rank: int, watchdog: Watchdog) -> Failure:
    if isinstance(error, UserError):
        return Failure(kind="refused", message=str(error))
    if isinstance(error, BackendError):
        return Failure(kind="backend", message=f"{error}\nAnother execution.backend may avoid this.")
    if isinstance(error, Diverged | SaveError):
        return Failure(kind="error", message=str(error))
    if problem := disk_problem(error):
        return unwritable(refused_path(error, run.path), problem)
    if is_out_of_memory(error):
        return Failure(
            kind="memory", message=f"Rank {rank} ran out of memory. {str(error).partition(chr(10))[0]}"
        )
    time.sleep(0.2)  # A broken connection can reach us before its killed owner is seen to be dead.
    text = "".join(traceback.format_exception(error, limit=-8)).rstrip()
    return watchdog.dead_peer() or Failure(kind="error", message=f"Rank {rank} failed:\n{text}")


def _train(job: Job, context: RankContext, prefetch: bool) -> FinalScores | None:
    """Sets up, trains and returns the final scores, or None if the run stopped early."""
    try:
        training, state = set_up(job, context, prefetch)
    except Stopped:  # During the reference's pass, whose results so far are cached.
        return None
    result = None
    with suppress(Stopped):
        result = final_scores(training, state) if train(training, state) else None
    training.loader.close()
    peak = int(context.ranks.all_reduce({}, {"peak": training.memory.peak_bytes()})["peak"])
    predicted = training.live.plan.memory.peak
    if context.ranks.device.type == "cpu":  # There the host's memory is measured.
        predicted += training.checkpointer.copy_bytes
    context.recorder.event("memory", predicted=predicted, measured=peak)
    context.recorder.status(step=state.step, peak_memory=peak, predicted_memory=predicted)
    return result


def run_rank(job: Job, stop: StopRequest, screen: TextIO, errors: TextIO | None = None) -> Exit:
    """Trains to the end or until asked to stop, and returns which it was.

    With `errors`, the rank owns its process: a failure is written there and ends it at once.
    Without, as in a debugger, no thread is started, nothing is timed and the exception reaches the caller.
    """
    # The launcher has turned these warnings off for the screen, and the rank inherits that.
    transformers.logging.set_verbosity(min(transformers.logging.get_verbosity(), logging.WARNING))
    run, ranks = RunFolder.of(job), _join(job)
    recorder = Recorder(job, ranks.is_main, screen)

    def end(failure: Failure) -> NoReturn:
        log.error(failure.message)
        if report_failure(run, failure):
            with suppress(OSError):
                print(f"\nerror: {visible(failure.message)}", file=errors, flush=True)
        watchdog.kill_suspended_peers()
        watchdog.tell_other_nodes()
        # An orderly exit would wait in the destructors of collectives that can never finish.
        os._exit(Exit.REFUSED if failure.kind == "refused" else Exit.FAILED)

    with ExitStack() as held:
        _claim(job, ranks, held)
        watchdog = Watchdog(run, ranks, parse_duration(job.execution.hang_timeout), end)
        held.callback(watchdog.stop)
        held.callback(recorder.close)
        held.enter_context(watching(recorder.show, ticking=bool(errors) and ranks.is_main))
        if errors:
            watchdog.start()
        try:
            result = _train(job, RankContext(ranks, recorder, stop, watchdog), prefetch=bool(errors))
            watchdog.forget_peers()
            ranks.barrier()
            if ranks.is_main:
                with watchdog.paused():
                    _conclude(run, result, recorder)
        except Exception as error:
            log.info("This rank is ending", exc_info=bool(errors))
            failure = _failure_of(error, run, ranks.rank, watchdog)
            if errors:
                end(failure)
            report_failure(run, failure)
            raise
    return Exit.DONE if result else Exit.STOPPED


def _conclude(run: RunFolder, result: FinalScores | None, recorder: Recorder) -> None:
    if result:
        release_memory()
        write_final(run, result, recorder)
    state = "finished" if result else "stopped"
    recorder.event("end", state=state)
    recorder.close()
    run.stop_file.unlink(missing_ok=True)
    release_reserve(run)
    recorder.status(state=state, stage=None)
    try:
        with run.replacing("report.html", recorder.say) as draft:
            write_report([run], draft)
    except Exception as error:  # The result is safe, and `shardrun report` can try again.
        log.exception("The report failed")
        recorder.say(f"warning: report.html could not be written: {error}")
    step = run.read_status()["step"]
    recorder.say(
        f"Finished. The result is in {run.final}"
        if result
        else f"Stopped at step {step}. Run again to resume."
    )
