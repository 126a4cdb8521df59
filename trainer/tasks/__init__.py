"""The tasks. Each module exports its `base.Task` as `TASK`, and has a row in `config.traits.TASKS`.

A task is a choice of parts: a model class, a row encoder, a forward pass and a predictor. The functions here
build those parts for a job. None of them reads weights.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING

from shardrun.trainer.config.job import Job
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.migrations import build_rules

if TYPE_CHECKING:  # Importing torch waits until the model's files have been found.
    from shardrun.trainer.config.model_files import ModelFiles
    from shardrun.trainer.data.examples import PreparedData
    from shardrun.trainer.data.row_encoder import RowEncoder
    from shardrun.trainer.model.spec import ModelSpec
    from shardrun.trainer.tasks.base import Task


def load_task(job: Job) -> Task:
    module = job.traits.problems.get(job.data.problem, job.traits.module)
    task = import_module(f"{__name__}.{module}").TASK
    return replace(task, **task.by_rows.get(job.objective.traits.rows, {}))


def model_spec(job: Job, files: ModelFiles | None = None) -> ModelSpec:
    """Reads the model's config. Before the model is loaded, apply `with_labels`.

    Without `files` it finds them: those that the job's run began from if it has begun, else those that the job names.
    """
    from shardrun.trainer.config.model_files import load_config
    from shardrun.trainer.tasks.starting_model import adapted_layers, starting_files

    run = RunFolder.of(job)
    files = files or starting_files(job, run)
    task, config = load_task(job), load_config(job, files)

    from shardrun.trainer.data.causal.detection import holds_chats
    from shardrun.trainer.data.preferences.encoders import holds_compared_chats
    from shardrun.trainer.data.tokenizer import load_tokenizer
    from shardrun.trainer.model.loading.stored_formats import bitsandbytes_kind, take_quantization
    from shardrun.trainer.model.spec import ModelSpec
    from shardrun.trainer.model.towers import published_class

    needs_template = holds_chats if job.objective.traits.rows == "supervised" else holds_compared_chats
    stored, settings = take_quantization(config, files.name), job.model
    if job.lora and settings.quantization == "none" and (kind := bitsandbytes_kind(stored)):
        settings = settings.model_copy(update={"quantization": kind})
    rules = build_rules(settings)
    auto_class = task.auto_class
    if rules.loads_published_class:
        auto_class = published_class(auto_class, config, files.adapter)
    spec = ModelSpec(
        settings=settings,
        files=files,
        config=config,
        auto_class=auto_class,
        peft_type=task.peft_type,
        purpose=job.task,
        generates=job.traits.generates,
        lora=job.lora,
        fused_lora=job.execution.kernels != "plain",
        seed=job.train.seed,
        load_tokenizer=cache(lambda: load_tokenizer(job, files, config, needs_template)),
        stored_quantization=stored,
        rules=rules,
        adapted_layers=partial(adapted_layers, run) if files.begun else frozenset,
    )
    if task.check_model:
        task.check_model(spec)
    return spec


def settle(job: Job, spec: ModelSpec) -> tuple[Job, ModelSpec]:
    """Fills in the keys that the job leaves to its data, such as `data.problem`. Call it before `prepare_job`."""
    decide = load_task(job).settle
    if not (values := decide(job, spec) if decide else {}):
        return job, spec
    job = job.updated(values)
    return job, model_spec(job, spec.files)


def with_labels(job: Job, spec: ModelSpec, label_names: Sequence[str]) -> ModelSpec:
    """Returns the spec with its config completed: the classes, the padding token and the task's own values."""
    config = copy.deepcopy(spec.config)
    if label_names:
        config.id2label = dict(enumerate(label_names))
        config.label2id = {name: index for index, name in enumerate(label_names)}
    if not (job.traits.causal and job.traits.generates):
        # A decoder used as a classifier finds each text's last token by this id.
        config.pad_token_id = config.get_text_config().pad_token_id = spec.tokenizer.pad_id
    for key, value in load_task(job).config_values.items():
        setattr(config, key, value)
    return replace(spec, config=config)


def row_encoder(job: Job, spec: ModelSpec) -> RowEncoder:
    encoder = load_task(job).encoder(job, spec.tokenizer, spec.config)
    encoder.run_has_begun = spec.files.begun
    return encoder


def prepare_job(job: Job, spec: ModelSpec) -> tuple[ModelSpec, PreparedData]:
    """Tokenizes the job's data, or finds it in the cache. Returns the spec with its labels, and the data."""
    from shardrun.trainer.data.prepare.splits import prepare_data

    data = prepare_data(job, row_encoder(job, spec))
    return with_labels(job, spec, data.label_names), data


def score_names(job: Job, data: PreparedData) -> list[str]:
    """The scores that an evaluation gives besides the loss and the hooks'. It tries a user's objective on a row."""
    from shardrun.trainer.data.examples import read_group
    from shardrun.trainer.objectives import objective_class

    objective, own = objective_class(job), load_task(job).predictor.score_names
    return [
        *objective.metrics_for(job, read_group(data.train, 0)),
        *(name for name in own if name != "perplexity" or objective.is_cross_entropy),
    ]
