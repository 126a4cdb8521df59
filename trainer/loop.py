"""The training loop, for every task and every backend."""

from shardrun.trainer.evaluation import timing
from shardrun.trainer.session import Session
from shardrun.trainer.step import run_step
from shardrun.trainer.stopping import Stopped

_SKIPS_IN_A_ROW = 3


class Diverged(Exception):
    """The loss or its gradient stays non-finite."""


def train(session: Session) -> bool:
    """True if the last step was reached and scored; False if the run was saved and stopped before."""
    total, stop_at = session.order.total_steps, session.stop.at_step or session.order.total_steps
    skipped: list[list[str]] = []
    try:
        _evaluate_if_due(session)  # Before training, or one that the last start did not finish.
        while session.step < min(total, stop_at):
            outcome = run_step(session, session.step + 1)
            session.step += 1
            session.recorder.step(outcome.record)

            skipped = [*skipped, outcome.bad_rows] if outcome.bad_rows else []
            if skipped:
                _note_skip(session, skipped)

            # Saving comes before scoring, which may take longer than the job has left.
            if outcome.stop or outcome.save or session.step in (total, stop_at):
                session.save()
            if outcome.stop:
                return False
            _evaluate_if_due(session)
    except Stopped:
        if session.step:
            session.save()
        return False
    return session.step == total


def _note_skip(session: Session, skipped: list[list[str]]) -> None:
    if len(skipped) < _SKIPS_IN_A_ROW:
        rows = "; ".join(skipped[-1])
        session.recorder.say(
            f"Step {session.step} was skipped: its loss or gradient is not finite. Rows: {rows}."
        )
        return
    rows = "; ".join(dict.fromkeys(row for step in skipped for row in step))
    raise Diverged(
        f"The loss or its gradient was not finite in {len(skipped)} steps in a row, up to step {session.step}; "
        f"none of them reached the weights. Look at {rows}. If those are sound, lower train.learning_rate or, "
        "in fp16, set execution.precision to bf16 or fp32."
    )


def _evaluate_if_due(session: Session) -> None:
    job, step, order = session.job, session.step, session.order
    due = timing.is_due(job.eval, step, order.total_steps, order.steps_per_epoch)
    if session.data.eval is None or not due or step in session.evaluated:
        return
    scores = session.score("eval", session.data.eval)
    if best := timing.improved(job.eval, session.best, step, scores):
        session.best = best
        session.save()
    session.evaluated[step] = scores
    session.recorder.evaluation(step, scores)
