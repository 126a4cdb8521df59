"""What an objective needs besides the model that it trains: a teacher or another reference."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from shardrun.trainer.checkpoint.run_identity import RunIdentity
from shardrun.trainer.config.data import Data
from shardrun.trainer.config.job import Job, Lora, Model
from shardrun.trainer.config.model_files import ModelFiles, class_names, find_model, trained_with
from shardrun.trainer.config.second_model import errors_of, frozen_job, second_model_settings
from shardrun.trainer.data.examples import PreparedData
from shardrun.trainer.data.tokenizer import load_tokenizer
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.resolving.spec import model_spec, with_labels
from shardrun.trainer.run.files import read_json
from shardrun.trainer.run.migrations import build_keys, files_as_begun
from shardrun.trainer.util.errors import UserError

_WITH_A_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


class SecondModel(NamedTuple):
    """A model that is only run, with a job of its own by which it is loaded."""

    role: str
    """`teacher` or `reference`, the option that names it."""
    job: Job
    spec: ModelSpec


def _frozen_spec(own: Job, files: ModelFiles) -> ModelSpec:
    spec = model_spec(own, files)
    # It is given token ids, so it needs no chat template, nor the tokens that one would add.
    return replace(
        spec, load_tokenizer=cache(lambda: load_tokenizer(own, files, spec.config, lambda _: False))
    )


def find_second_model(job: Job, stored: RunIdentity | None = None) -> SecondModel | None:
    """Finds the files of the job's teacher or other reference, if it has one. Reads no weights.

    `stored` is the identity of the run, if that has begun.
    """
    if not (named := job.objective.second_model):
        return None
    role, settings = named[0], second_model_settings(job)
    with errors_of(role):
        files = find_model(settings)
        if stored and stored.objective_inputs:
            files = files_as_begun(files, stored.objective_inputs, f"The {role}'s ")
        own = frozen_job(job, settings, Lora() if files.adapter else None)
        return SecondModel(role, own, _frozen_spec(own, files))


def adapter_to_merge(job: Job, files: ModelFiles) -> tuple[Job, ModelSpec]:
    """Returns the job and the spec that load the adapter for `lora.fresh` to merge, as it was trained."""
    assert files.to_merge
    adapter, files = files.to_merge, files.unmerged()
    trained = trained_with(adapter)
    # A run that quantizes would round a small update back to the quantized values. Added to the base's own values,
    # it changes as many of the roundings as it should.
    quantization = trained.get("quantization", "none") if job.model.quantization == "none" else "none"
    keys = {"quantization": quantization, **build_keys(trained)}
    settings = Model(name=job.model.name, trust_remote_code=job.model.trust_remote_code, **keys)
    own = frozen_job(job, settings, Lora())
    made_for = files.adapter_config().get("task_type")
    if made_for == "CAUSAL_LM":  # Such as under a reward model's new head.
        own = own.model_copy(update={"task": "causal-lm", "data": Data(train=job.data.train)})
    spec = _frozen_spec(own, files)
    if made_for in _WITH_A_HEAD and made_for != spec.peft_type:
        raise UserError(
            f"{job.model.name} holds the head of another task ({made_for}), so lora.fresh cannot merge it for "
            f"{job.task}. Set `task` to the one that it was trained for, or start from its base model, {files.name}."
        )
    if spec.stored_quantization and job.model.quantization != "none":
        raise UserError(
            f"{files.name} is stored quantized, so quantizing it again would round the merged adapter away. "
            "Set model.quantization=none, or model.base to the unquantized model."
        )
    labels = read_json(adapter / "config.json").get("id2label", {}) if own.traits.has_classes else {}
    return own, with_labels(own, spec, class_names(labels))


def check_second_model(second: SecondModel, spec: ModelSpec, data: PreparedData) -> None:
    """Raises `UserError` unless it can read the examples that were prepared for the model of `spec`."""
    name, own = second.spec.settings.name, second.spec.tokenizer.hf.get_vocab()
    wanted = spec.tokenizer.hf.get_vocab()
    if differing := sorted((index, token) for token, index in wanted.items() if own.get(token) != index):
        index, token = differing[0]
        raise UserError(
            f"The {second.role} {name} has another vocabulary than {spec.settings.name}: {len(differing):,} of the "
            f"{len(wanted):,} tokens differ, first {token!r} with the id {index}. "
            f"Set objective.{second.role} to a model with the same tokenizer."
        )
    longest = max(int(split.lengths.max()) for split in (data.train, data.eval, data.test) if split)
    text = second.spec.config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    if positions and positions < longest and not getattr(text, "rope_parameters", None):
        raise UserError(
            f"The {second.role} {name} has only {positions} positions, and an example has {longest} tokens. "
            f"Set data.max_length={positions}."
        )
