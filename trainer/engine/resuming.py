"""Choosing the checkpoint that a start resumes from: the newest one that is sound and belongs to this job."""

from collections.abc import Iterator

from shardrun.trainer.checkpoint import folder as checkpoints
from shardrun.trainer.checkpoint.folder import CheckpointState, DamagedCheckpoint
from shardrun.trainer.checkpoint.integrity import newest_sound, verify
from shardrun.trainer.checkpoint.retention import move_aside
from shardrun.trainer.checkpoint.run_identity import RunIdentity, check_resume
from shardrun.trainer.config.job import Job
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.engine.state import RankContext
from shardrun.trainer.evaluation.timing import best_of
from shardrun.trainer.model.forward.rope_lengths import switch_length
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.resolving.job import Resolved
from shardrun.trainer.run.folder import RunFolder


def _with_sound_best(
    run: RunFolder, context: RankContext, state: CheckpointState, steps: list[int]
) -> CheckpointState:
    """Forgets the best step if its weights are lost, which must not come to light only after the last step."""
    if state.best is None or state.best.step == state.step:
        return state
    folder = checkpoints.checkpoint_path(run, state.best.step)
    finding = f"{folder} is gone."
    if state.best.step in steps:
        try:
            verify(folder, context.ranks, weights_only=True)
        except DamagedCheckpoint as damage:
            finding = damage.finding
        else:
            return state
    context.recorder.say(
        f"warning: {finding} It was the best so far, so final/ will be the best from here on."
    )
    return state.model_copy(update={"best": None})


def _with_earlier_best(job: Job, ranks: Ranks, state: CheckpointState, steps: list[int]) -> CheckpointState:
    """Finds the best of the saved steps, if `eval.patience` is new and so no best step was recorded."""
    if not job.eval.tracked or Job.model_validate(state.job).eval.tracked:
        return state
    evaluated = ranks.broadcast(RunFolder.of(job).evaluations() if ranks.is_main else {})
    saved = {step: scores for step, scores in evaluated.items() if step in steps and step <= state.step}
    return state.model_copy(update={"best": best_of(job.eval, saved)})


def stored_identity(run: RunFolder, ranks: Ranks) -> RunIdentity | None:
    """The identity in the run's newest checkpoint, or None if it has no checkpoint. A collective."""
    latest = ranks.broadcast(checkpoints.latest_checkpoint(run))
    return RunIdentity.stored_in(checkpoints.read_state(latest)) if latest else None


def resumed_state(
    resolved: Resolved, identity: RunIdentity, total_steps: int, context: RankContext
) -> CheckpointState | None:
    """Returns the state to resume from, or None for a run without checkpoints. A collective.

    Damaged checkpoints are named and moved aside. Raises `UserError` if none is left, or if the checkpoint has
    another identity.
    """
    job, data = resolved.job, resolved.data
    run, ranks, recorder = RunFolder.of(job), context.ranks, context.recorder
    folders = ranks.broadcast(checkpoints.step_folders(run.checkpoints) if ranks.is_main else {})
    if not folders:
        return None
    folder, state, damaged = newest_sound(list(folders.values()), ranks)
    check_resume(folder, state, identity, data, total_steps)
    if damaged:
        aside = ranks.broadcast(move_aside(sorted(damaged), "damaged") if ranks.is_main else None)
        for finding in damaged.values():
            recorder.say(f"warning: {finding} It was moved to {aside}.")
    state = _with_earlier_best(job, ranks, state, list(folders))
    state = _with_sound_best(run, context, state, list(folders))
    recorder.say(f"Resuming from step {state.step}.")
    if state.total_steps != total_steps:
        recorder.say(
            f"The run now has {total_steps} steps, not {state.total_steps}: the learning-rate schedule is recomputed."
        )
    if state.data_fingerprint != data.fingerprint:
        recorder.say("From here on the run trains on the corrected rows.")
    if ranks.is_main:
        for correction in corrected_computations(state, job, resolved.spec, resolved.facts.longest):
            recorder.say(correction)
    return state


def corrected_computations(state: CheckpointState, job: Job, spec: ModelSpec, longest: int) -> Iterator[str]:
    """Yields a notice for each computation that differs from that of the steps before this checkpoint."""
    effect = "The curve may differ from here on, and --restart trains the whole run this way."
    if job.lora and state.rounded_adapter_output:
        yield f"The steps so far rounded part of the adapter's output away in 16 bits, and it is now kept. {effect}"
    switch = switch_length(spec.config)
    if state.rope_followed_micro_batch and switch and longest > switch:
        yield f"RoPE's frequencies followed the longest example of a micro-batch, and now follow each one's. {effect}"
