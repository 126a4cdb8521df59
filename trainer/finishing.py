"""After the last step: the final scores on every rank, then `final/` on the first."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardrun.trainer.checkpoint.export import export_checkpoint, replacing
from shardrun.trainer.checkpoint.folder import checkpoint_path
from shardrun.trainer.checkpoint.hub import PushError, push
from shardrun.trainer.config.run_folder import RunFolder, write_json
from shardrun.trainer.recorder import Recorder
from shardrun.trainer.session import Session

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Task


@dataclass(frozen=True)
class Result:
    """It holds no model, so that the trained one can be freed before the export loads its own."""

    task: Task
    step: int
    scores: dict[str, dict[str, float]]


def final_scores(session: Session) -> Result:
    step, data, scores = session.best.step if session.best else session.step, session.data, {}
    if session.job.eval.best and not session.best:
        session.recorder.say(
            f"warning: No evaluation gave {session.job.eval.best}, so final/ is the last step."
        )
    if data.eval and step == session.step:
        scores["eval"] = session.evaluated[step]
    elif data.eval:
        session.recorder.say(f"The best {session.job.eval.best} was at step {step}, which becomes final/.")
        session.go_back_to(step)
        scores["eval"] = session.score("eval", data.eval)
    if data.test:
        scores["test"] = session.score("test", data.test)
        session.recorder.scores("test", scores["test"])
    return Result(session.task, step, scores)


def write_final(run: RunFolder, result: Result, recorder: Recorder) -> None:
    for name, scores in result.scores.items():
        write_json(run.path / f"{name}_results.json", scores)
    export = result.task.job.export
    with recorder.stage("export"), replacing(run.final) as folder:
        export_checkpoint(result.task, checkpoint_path(run, result.step), folder, export.merge, result.scores)
    if export.hub:
        try:
            with recorder.stage("push"):
                recorder.say(f"Pushed to {push(run.final, export.hub, export.private)}")
        except PushError as error:
            recorder.event("error", kind="push", message=str(error))
            recorder.status(warning=str(error))
            recorder.say(f"warning: {error}")
