"""Describes a job's model as a `ModelSpec`, from its config and its task. Nothing here reads weights."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import ModelFiles, load_config
from shardrun.trainer.data.causal.detection import holds_chats
from shardrun.trainer.data.preferences.encoders import holds_compared_chats
from shardrun.trainer.data.row_encoder import RowEncoder
from shardrun.trainer.data.tokenizer import load_tokenizer
from shardrun.trainer.model.loading.stored_formats import bitsandbytes_kind, take_quantization
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.model.towers import published_class
from shardrun.trainer.resolving.starting_model import adapted_layers, starting_files
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.migrations import build_rules
from shardrun.trainer.tasks import load_task


def model_spec(job: Job, files: ModelFiles | None = None) -> ModelSpec:
    """Reads the model's config. A model that is to be loaded needs its labels too, from `with_labels`.

    Without `files`, it takes those that the job's run began from or, for a new run, those that the job names.
    """
    run = RunFolder.of(job)
    files = files or starting_files(job, run)
    task, config = load_task(job), load_config(job, files)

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
