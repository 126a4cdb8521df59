"""Builds everything that one rank needs for its next step. `set_up` reads from top to bottom."""

from functools import partial

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.batching.loader import StepLoader
from shardrun.trainer.batching.sampler import Sampler
from shardrun.trainer.checkpoint.checkpointer import Checkpointer
from shardrun.trainer.checkpoint.folder import CheckpointState, checkpoint_path, saved_events
from shardrun.trainer.checkpoint.tensors import SavedTensors
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import fetch_weights
from shardrun.trainer.data.examples import read_group
from shardrun.trainer.engine.building import Builder
from shardrun.trainer.engine.device_settings import resume_garbage_collection, use_cores, use_device
from shardrun.trainer.engine.live_plan import LivePlan, launched_layout, launched_workload
from shardrun.trainer.engine.reference_pass import reference_pass_for_training
from shardrun.trainer.engine.resuming import resumed_state, stored_identity
from shardrun.trainer.engine.starting import keep_starting_model
from shardrun.trainer.engine.state import RankContext, Training, TrainState
from shardrun.trainer.engine.trial import try_memory
from shardrun.trainer.objectives.cross_entropy import WeightedCrossEntropy
from shardrun.trainer.planning.memory.watch import MemoryWatch, release_memory
from shardrun.trainer.resolving.job import resolve
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.progress import activity
from shardrun.trainer.tasks import load_task


def set_up(job: Job, context: RankContext, prefetch: bool) -> tuple[Training, TrainState]:
    """Returns the parts of the training loop, and how far the run has come. A collective, which may raise `Stopped`.

    With `prefetch`, threads collate the next steps and write the checkpoints. The watchdog, which ends a run that
    hangs, is paused during the steps that may take long on one rank while the others wait.
    """
    run, ranks, recorder = RunFolder.of(job), context.ranks, context.recorder
    layout = launched_layout(job, ranks)
    use_cores(ranks)

    # 1. Resolve the job: decide its `auto` keys, describe its model and tokenize its data.
    with recorder.stage("data"), context.watchdog.paused():
        stored = stored_identity(run, ranks)
        # A run copies the adapter that it starts from.
        files = keep_starting_model(job, stored, ranks, recorder.say)
        resolved = resolve(job, stored, files)
        resolved.check_trainable()
        fetch_weights(resolved.spec.files)
    job, spec, data = resolved.job, resolved.spec, resolved.data
    sampler = Sampler(job, data.train)

    # 2. Find the checkpoint to resume from, if any. It must have been made from the same job, model and data.
    recorder.status(stage="verifying")
    with activity("Verifying the files"), context.watchdog.paused():
        identity = resolved.identity(ranks)
        resumed = resumed_state(resolved, identity, sampler.total_steps, context)
    state = TrainState()
    if resumed:
        state = TrainState(resumed.step, resumed.best if job.eval.tracked else None)

    # 3. Plan how to run it on the devices that the ranks really got. Only rank 0 calls `measure`.
    with activity("Planning"), context.watchdog.paused():
        measure = partial(launched_workload, resolved, ranks)
        live = LivePlan(job, measure, layout, ranks, recorder.say, trains=True)
    use_device(ranks, live.plan)
    memory = MemoryWatch(ranks.device, live.plan)
    resume_garbage_collection()

    # 4. Record this start. A resume drops the events that came after its checkpoint.
    history = saved_events(checkpoint_path(run, resumed.step), resumed) if resumed and ranks.is_main else []
    recorder.start(
        state.step, sampler.total_steps, history, backend=layout.backend, world_size=layout.world_size
    )

    # 5. Build the model with `model.build.build_model`, and the objective with its teacher or reference.
    # If a kernel fails its check, `live` plans again without it.
    def between_layers(*_: object) -> None:
        ranks.beat()  # This tells the watchdog that the rank is alive.
        memory.check()

    longest = live.plan.longest_example
    builder = Builder(live, ranks, longest, trains=True, between_layers=between_layers, stage=recorder.stage)
    reference = reference_pass_for_training(resolved, context, live.plan, sampler, state.step + 1)
    restore = partial(_restore_weights, run, resumed) if resumed else None
    objective = builder.objective(job, spec, resolved.second, reference, read_group(data.train, 0), restore)
    if resolved.class_weights is not None:
        objective = WeightedCrossEntropy(objective, resolved.class_weights)

    # 6. Put the parts of the loop together.
    checkpointer = Checkpointer(
        job, objective.backend, data, sampler, identity, recorder, context.watchdog.paused,
        in_background=live.plan.background_saves and prefetch,
    )  # fmt: skip
    training = Training(
        job=job,
        context=context,
        data=data,
        sampler=sampler,
        loader=StepLoader(job.train, data.train, sampler, objective.batcher, prefetch),
        backend=objective.backend,
        objective=objective,
        predictor=load_task(job).predictor(job, spec),
        checkpointer=checkpointer,
        memory=memory,
        live=live,
    )

    # 7. Try the largest micro-batch, so that a job which cannot fit fails now.
    # When the trial ends, `starting` resets the optimizer, or loads its state from the checkpoint.
    with recorder.stage("trial"), checkpointer.starting(resumed):
        try_memory(training, state.step + 1)
    state.evaluated = ranks.broadcast(run.evaluations() if ranks.is_main else {})
    return training, state


def _restore_weights(run: RunFolder, resumed: CheckpointState, backend: Backend) -> None:
    SavedTensors(checkpoint_path(run, resumed.step), resumed).restore(backend, weights=True)
    release_memory()
