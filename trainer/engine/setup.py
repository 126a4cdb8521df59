"""Builds everything that one rank needs for its next step, from the job and any checkpoint."""

import gc
import os
from collections.abc import Callable

from shardrun.trainer.batching.facts import data_facts
from shardrun.trainer.batching.loader import StepLoader
from shardrun.trainer.batching.sampler import Sampler
from shardrun.trainer.checkpoint.checkpointer import Checkpointer
from shardrun.trainer.checkpoint.folder import checkpoint_path, saved_events
from shardrun.trainer.checkpoint.tensors import SavedTensors
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.launch_environment import job_as_launched
from shardrun.trainer.config.model_files import fetch_weights
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.examples import PreparedData, read_group
from shardrun.trainer.data.labels.class_weights import class_weights
from shardrun.trainer.engine.device_settings import use_cores, use_device
from shardrun.trainer.engine.loading import load_objective
from shardrun.trainer.engine.planning import RankPlanner
from shardrun.trainer.engine.recovery import Recovery
from shardrun.trainer.engine.reference_pass import (
    ReferencePass,
    evaluation_batches,
    training_batches,
    training_pass,
)
from shardrun.trainer.engine.resuming import as_resumed, resumed_state
from shardrun.trainer.engine.second_models import load_frozen, run_other_reference
from shardrun.trainer.engine.starting import keep_starting_model
from shardrun.trainer.engine.state import RankContext, Training, TrainState
from shardrun.trainer.engine.trial import try_memory
from shardrun.trainer.model.adapters.continued import check_new_tokens
from shardrun.trainer.objectives import objective_class
from shardrun.trainer.objectives.base import Objective
from shardrun.trainer.objectives.cross_entropy import WeightedCrossEntropy
from shardrun.trainer.objectives.reference import ReferenceTable
from shardrun.trainer.planning.memory.watch import MemoryWatch
from shardrun.trainer.run.cache import note_use
from shardrun.trainer.run.fallback import with_fallback
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.progress import activity
from shardrun.trainer.tasks import load_task, model_spec, prepare_job, settle
from shardrun.trainer.tasks.identity import identify
from shardrun.trainer.tasks.second_model import check_second_model, find_second_model
from shardrun.trainer.util.errors import UserError


def _reference_pass(
    job: Job,
    context: RankContext,
    table: ReferenceTable,
    data: PreparedData,
    sampler: Sampler,
    first_step: int,
) -> ReferencePass:
    batches = training_batches(job, data.train, sampler, first_step) + evaluation_batches(
        job, data.eval, data.test
    )
    recorder = context.recorder
    return ReferencePass(
        job,
        table,
        batches,
        recorder.say,
        context.asked_to_stop,
        lambda known: recorder.status(reference_cached=known),
    )


def _load(
    run: RunFolder,
    context: RankContext,
    planner: RankPlanner,
    plan: Plan,
    between_layers: Callable[..., None],
    saved: SavedTensors | None,
) -> tuple[Objective, Plan]:
    """Loads the model, and returns its objective with the plan as it will really run."""
    ranks = context.ranks
    objective, plan = load_objective(
        planner.job, planner.spec, plan, ranks, plan.longest_example, between_layers, saved=saved
    )
    for name, objection in plan.failed_checks.items():
        what = {"state": "recurrent layers' kernel", "chunked_loss": "chunked loss"}.get(
            name, f"{name} kernel"
        )
        failure = f"warning: The {what} failed its check and is not used: {objection}."
        context.recorder.say(plan.reasons["fast_path"] if name == "packing" else failure)
    if plan.failed_checks:
        plan = planner.after_failed_checks(plan, objective.backend)
    if ranks.is_main:
        run.write_plan(plan)
    return objective, plan


def set_up(job: Job, context: RankContext, prefetch: bool) -> tuple[Training, TrainState]:
    """Prepares the data, plans, loads the model, tries the largest micro-batch and resumes. A collective.

    A reference model's pass comes before the resume, while the model still has its starting weights. It may raise
    `Stopped`.
    """
    run, ranks, recorder = RunFolder.of(job), context.ranks, context.recorder
    use_cores(ranks)
    job, stored = as_resumed(job, ranks)
    with recorder.stage("data"), context.watchdog.paused():
        job, spec = settle(job, model_spec(job, keep_starting_model(job, stored, ranks, recorder.say)))
        leaner, reasons = with_fallback(job)
        launched, layout = job_as_launched(leaner, os.environ, ranks.world_size)
        spec, data = prepare_job(job, spec)
        check_new_tokens(spec)
        weights = class_weights(job, data)
        fetch_weights(spec.files)
        metric_names = objective_class(job).metrics_for(job, read_group(data.train, 0))
        if second := find_second_model(launched, stored):
            check_second_model(second, spec, data)
        sampler, facts = Sampler(job, data.train), data_facts(job, data)
        planner = RankPlanner(launched, spec, layout, ranks, facts, reasons, second.spec if second else None)
        plan = planner.plan()
    if not gc.isenabled():  # It was turned off for the imports, which are now done.
        gc.freeze()
        gc.enable()

    recorder.status(stage="verifying")
    with activity("Verifying the files"), context.watchdog.paused():
        identity = identify(job, spec, data, second, ranks)
        resumed = resumed_state(job, context, spec, data, sampler.total_steps, identity)
    state = TrainState(resumed.step, resumed.best if job.eval.tracked else None) if resumed else TrainState()
    history = saved_events(checkpoint_path(run, resumed.step), resumed) if resumed and ranks.is_main else []
    recorder.start(
        state.step, sampler.total_steps, history, backend=layout.backend, world_size=layout.world_size
    )
    use_device(ranks, plan)
    memory = MemoryWatch(ranks.device, plan)
    if ranks.is_main:
        run.write_plan(plan)

    def between_layers(*_: object) -> None:
        ranks.beat()
        memory.check()

    reference = None
    if objective_class(job).needs_reference(job):
        with context.watchdog.paused():
            table = ReferenceTable(second.spec if second else spec, plan, ranks, training_pass(job, data))
        note_use(table.folder, job.output)
        reference = _reference_pass(job, context, table, data, sampler, state.step + 1)
    if reference and second and reference.is_needed():
        with recorder.stage("reference"):
            run_other_reference(reference, second, plan, between_layers)
    needs_start = bool(reference and reference.is_needed())
    with recorder.stage("loading"):
        teacher = (
            load_frozen(second, plan, ranks, between_layers) if second and job.objective.teacher else None
        )
        saved = SavedTensors(checkpoint_path(run, resumed.step), resumed) if resumed else None
        objective, plan = _load(run, context, planner, plan, between_layers, None if needs_start else saved)
    if teacher and teacher.forward.context != objective.forward.context:
        raise UserError(
            "Of the model and its teacher, only one can be split over ranks. Set execution.context_parallel=1."
        )
    if reference and needs_start:
        with recorder.stage("reference"):
            reference.run(objective, plan.micro_batch_tokens)
        if saved:
            saved.restore(objective.backend, weights=True)
    del saved  # It keeps files mapped.
    objective.metric_names, objective.teacher = metric_names, teacher
    objective.reference = reference.table if reference else None
    if weights is not None:
        objective = WeightedCrossEntropy(objective, weights)
    checkpointer = Checkpointer(
        job, objective.backend, data, sampler, identity, recorder, context.watchdog.paused,
        in_background=plan.background_saves and prefetch,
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
        recovery=Recovery(job, plan, objective.backend, recorder),
    )
    with recorder.stage("trial"), training.checkpointer.starting(resumed):
        try_memory(training, state.step + 1)
    state.evaluated = ranks.broadcast(run.evaluations() if ranks.is_main else {})
    return training, state
