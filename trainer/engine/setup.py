"""Builds everything that one rank needs for its next step. `set_up` reads from top to bottom."""

import gc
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
from shardrun.trainer.engine.device_settings import use_cores, use_device
from shardrun.trainer.engine.live_plan import LivePlan, launched_layout, launched_workload
from shardrun.trainer.engine.loading import Loader
from shardrun.trainer.engine.reference_pass import pass_before_training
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

    Without `prefetch`, no thread is started. The watchdog is paused wherever ranks may rightly wait for a long time.
    """
    run, ranks, recorder = RunFolder.of(job), context.ranks, context.recorder
    layout = launched_layout(job, ranks)
    use_cores(ranks)

    # 1. Resolve the job: decide its `auto` keys, describe its model and tokenize its data.
    with recorder.stage("data"), context.watchdog.paused():
        stored = stored_identity(run, ranks)
        resolved = resolve(job, stored, keep_starting_model(job, stored, ranks, recorder.say))
        resolved.check_trainable()
        fetch_weights(resolved.spec.files)
    job, spec, data = resolved.job, resolved.spec, resolved.data
    sampler = Sampler(job, data.train)

    # 2. Find the checkpoint to resume from, if any. It must have been made from the same job, model and data.
    recorder.status(stage="verifying")
    with activity("Verifying the files"), context.watchdog.paused():
        identity = resolved.identity(ranks)
        resumed = resumed_state(resolved, identity, sampler.total_steps, context)
    state = TrainState(resumed.step, resumed.best if job.eval.tracked else None) if resumed else TrainState()

    # 3. Plan how to run it on the devices that the ranks really got.
    with activity("Planning"), context.watchdog.paused():
        live = LivePlan(
            job, partial(launched_workload, resolved, ranks), layout, ranks, recorder.say, trains=True
        )
    if not gc.isenabled():  # It was turned off to speed up the imports, which are now done.
        gc.freeze()
        gc.enable()
    history = saved_events(checkpoint_path(run, resumed.step), resumed) if resumed and ranks.is_main else []
    recorder.start(
        state.step, sampler.total_steps, history, backend=layout.backend, world_size=layout.world_size
    )
    use_device(ranks, live.plan)
    memory = MemoryWatch(ranks.device, live.plan)

    # 4. Build the models and the objective. If a kernel fails its check, `live` plans again without it.
    def between_layers(*_: object) -> None:
        ranks.beat()
        memory.check()

    loader = Loader(live, ranks, live.plan.longest_example, True, between_layers, recorder.stage)
    reference = pass_before_training(resolved, context, live.plan, sampler, state.step + 1)
    restore = partial(_restore_weights, run, resumed) if resumed else None
    objective = loader.objective(job, spec, resolved.second, reference, read_group(data.train, 0), restore)
    if resolved.class_weights is not None:
        objective = WeightedCrossEntropy(objective, resolved.class_weights)

    # 5. Put the parts of the loop together.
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

    # 6. Try the largest micro-batch, so that a job which cannot fit fails now. Then load the optimizer's state.
    with recorder.stage("trial"), checkpointer.starting(resumed):
        try_memory(training, state.step + 1)
    state.evaluated = ranks.broadcast(run.evaluations() if ranks.is_main else {})
    return training, state


def _restore_weights(run: RunFolder, resumed: CheckpointState, backend: Backend) -> None:
    SavedTensors(checkpoint_path(run, resumed.step), resumed).restore(backend, weights=True)
    release_memory()
