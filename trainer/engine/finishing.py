"""Ends a run: all ranks compute the final scores, then rank 0 exports `final/`."""

from dataclasses import dataclass

from shardrun.trainer.checkpoint.export import Export
from shardrun.trainer.checkpoint.folder import checkpoint_path, read_state
from shardrun.trainer.checkpoint.hub import PushError, push
from shardrun.trainer.checkpoint.integrity import verify
from shardrun.trainer.config.job import Job
from shardrun.trainer.engine.loop import evaluate
from shardrun.trainer.engine.state import Training, TrainState
from shardrun.trainer.evaluation.timing import best_of
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.reporting.recorder import Recorder
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import replacing_recorded


@dataclass(frozen=True)
class FinalScores:
    """The step that becomes `final/`, and its scores by split.

    It holds no model, so that the trained one can be freed before the export loads its own.
    """

    job: Job
    spec: ModelSpec
    step: int
    scores: dict[str, dict[str, float]]


def final_scores(training: Training, state: TrainState) -> FinalScores:
    """Scores the best step, or else the last. Training cannot go on afterwards. A collective."""
    job, data, recorder = training.job, training.data, training.context.recorder
    step, scores = state.best.step if state.best else state.step, {}
    if job.eval.tracked and not state.best:
        recorder.say(f"warning: No evaluation gave {job.eval.tracked}, so final/ is the last step.")
    elif (overall := best_of(job.eval, state.evaluated)) and overall.step != step:
        recorder.say(
            f"warning: The best {job.eval.tracked} was at step {overall.step}, which has no checkpoint. "
            f"Step {step} is the best that has one, and becomes final/."
        )
    elif step != state.step:
        recorder.say(f"The best {job.eval.tracked} was at step {step}, which becomes final/.")
    with training.context.watchdog.paused():
        verify(checkpoint_path(RunFolder.of(job), step), training.context.ranks, weights_only=True)
    if data.eval and step == state.step:
        scores["eval"] = state.evaluated[step]
    elif data.eval:
        training.checkpointer.load_weights(step)
        scores["eval"] = evaluate(training, "eval", data.eval, state.step)
    if data.test:
        scores["test"] = evaluate(training, "test", data.test, state.step)
        recorder.scores("test", scores["test"])
    return FinalScores(training.backend.job, training.predictor.spec, step, scores)


def write_final(run: RunFolder, result: FinalScores, recorder: Recorder) -> None:
    """Writes the scores, exports the chosen step to `final/`, and pushes it if asked. Call it on rank 0 only."""
    for name, scores in result.scores.items():
        run.write_json(f"{name}_results.json", scores, recorder.say)
    export, checkpoint = result.job.export, checkpoint_path(run, result.step)
    state, old = read_state(checkpoint), run.exported_files(run.final)
    with (
        recorder.stage("export"),
        replacing_recorded(run.final, old, state.base_model, recorder.say) as draft,
    ):
        Export(result.spec, result.job, draft, result.step, result.scores, recorder.say).from_checkpoint(
            checkpoint, state, export.merge
        )
    if export.hub:
        try:
            with recorder.stage("push"):
                recorder.say(
                    f"Pushed to {push(run.final, export.hub, export.private, run.exported_files(run.final))}"
                )
        except PushError as error:
            recorder.event("error", kind="push", message=str(error))
            recorder.status(warning=str(error))
            recorder.say(f"warning: {error}")
