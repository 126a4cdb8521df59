"""What an objective needs besides the model that it trains: a teacher, another reference, or the user's code."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from shardrun.trainer.checkpoint.base_model import fingerprint
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job, Lora
from shardrun.trainer.config.model_files import fetch_weights, find_model
from shardrun.trainer.config.second_model import errors_of, frozen_job, second_model_settings
from shardrun.trainer.config.user_code import code_checksum
from shardrun.trainer.data.examples import PreparedData
from shardrun.trainer.data.tokenizer import load_tokenizer
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.tasks import model_spec


class SecondModel(NamedTuple):
    """A model that is only run, with a job of its own by which it is loaded."""

    role: str
    """`teacher` or `reference`, the option that names it."""
    job: Job
    spec: ModelSpec


def find_second_model(job: Job) -> SecondModel | None:
    """Finds the files of the job's teacher or other reference, if it has one. Reads no weights."""
    if not (named := job.objective.second_model):
        return None
    role, settings = named[0], second_model_settings(job)
    with errors_of(role):
        own = frozen_job(job, settings, Lora() if find_model(settings).adapter else None)
        spec = model_spec(own)
    # It is given the student's token ids, so it needs no chat template, nor the tokens that one would add.
    tokenizer = cache(lambda: load_tokenizer(own, spec.files, spec.config, lambda _: False))
    return SecondModel(role, own, replace(spec, load_tokenizer=tokenizer))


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


def objective_inputs(job: Job, second: SecondModel | None, ranks: Ranks | None = None) -> dict[str, str]:
    """Identifies the user's code and the second model, which a resume may not change. With `ranks`, a collective."""
    found = (
        {f"The code of {job.objective.name}": code_checksum(job.objective.name)}
        if job.objective.is_own
        else {}
    )
    if second:
        fetch_weights(second.spec.files)
        parts = fingerprint(second.spec.files, ranks)
        found |= {f"The {second.role}'s {name}": value for name, value in parts.items()}
    return found
