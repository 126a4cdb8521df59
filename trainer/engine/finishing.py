"""Ends a run: all ranks compute the final scores, then rank 0 exports `final/`."""

from dataclasses import dataclass

import torch

from shardrun.trainer.checkpoint.base_model import fingerprint
from shardrun.trainer.checkpoint.folder import CheckpointState, checkpoint_path, read_state
from shardrun.trainer.checkpoint.integrity import verify
from shardrun.trainer.checkpoint.rounding import Rounding
from shardrun.trainer.checkpoint.run_identity import RunIdentity
from shardrun.trainer.config.job import Job
from shardrun.trainer.engine.loop import evaluate
from shardrun.trainer.engine.state import Training, TrainState
from shardrun.trainer.evaluation.timing import best_of
from shardrun.trainer.export.exporter import Export
from shardrun.trainer.export.hub import PushError, push
from shardrun.trainer.export.sharing import shareable
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.reporting.recorder import Recorder
from shardrun.trainer.run.files import read_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import README, replacing_recorded, unchanged
from shardrun.trainer.util.file_names import TRAINING_CONFIG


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
    """Scores the best step, or else the last, as it is exported. Training cannot go on afterwards. A collective."""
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
    # A 16-bit forward pass sees fully trained weights rounded to the nearest value, which hides a small update.
    dtype = training.backend.dtype
    rounding = Rounding(dtype, job.train.seed) if not job.lora and dtype != torch.float32 else None
    reloads = step != state.step or rounding is not None
    if reloads and (data.eval or data.test):
        training.checkpointer.load_weights(step, rounding)
    if data.eval and reloads:
        scores["eval"] = evaluate(training, "eval", data.eval, state.step)
    elif data.eval:
        scores["eval"] = state.evaluated[step]
    if data.test:
        scores["test"] = evaluate(training, "test", data.test, state.step)
        recorder.scores("test", scores["test"])
    return FinalScores(training.backend.job, training.predictor.spec, step, scores)


def _is_current(run: RunFolder, result: FinalScores, state: CheckpointState) -> bool:
    """Whether `final/` is whole, and was written from this very checkpoint with these settings and scores."""
    files = {name: written for name, written in run.exported_files(run.final).items() if name != README}
    if not files or len(unchanged(run.final, files)) < len(files):
        return False
    saved_at = max((written.mtime_ns for written in state.files.values()), default=0)
    then, now = shareable(read_json(run.final / TRAINING_CONFIG)), shareable(result.job.to_dict())
    metrics = read_json(run.final / "metrics.json")
    scores = {f"{split}_{name}" for split, found in result.scores.items() for name in found}
    return (
        all(written and written.mtime_ns >= saved_at for written in files.values())
        and all(then.get(key) == now[key] for key in ("name", "eval", "export"))
        and (metrics.get("step"), metrics.keys() - {"step"}) == (result.step, scores)
    )


def write_final(run: RunFolder, result: FinalScores, recorder: Recorder) -> None:
    """Writes the scores, exports the chosen step to `final/`, and pushes it if asked. Call it on rank 0 only.

    A `final/` that is up to date is left as it is, since other runs may have begun from it.
    """
    for name, scores in result.scores.items():
        run.write_json(f"{name}_results.json", scores, recorder.say)
    export, checkpoint = result.job.export, checkpoint_path(run, result.step)
    state, old = read_state(checkpoint), run.exported_files(run.final)
    if not _is_current(run, result, state):
        stored, files = RunIdentity.stored_in(state), result.spec.files
        with (
            recorder.stage("export"),
            replacing_recorded(run.final, old, stored.as_fields(), recorder.say) as draft,
        ):
            # The base is read again, and may have been replaced while the run trained.
            RunIdentity(base_model=fingerprint(files), files=files).check(stored, checkpoint)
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
