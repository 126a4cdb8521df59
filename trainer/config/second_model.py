"""The settings by which a teacher or a reference model is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardrun.trainer.config.job import Job, Lora, Model
from shardrun.trainer.config.model_files import find_model
from shardrun.trainer.config.objective import ObjectiveSettings
from shardrun.trainer.util.errors import UserError


def second_model_settings(job: Job) -> Model:
    """Returns the job's teacher or reference model as a `model` section. The job must name one."""
    assert job.objective.second_model
    named = job.objective.second_model[1]
    # A reference is compared with the model token by token, so by default it is rounded in the same way.
    quantization = named.quantization or ("none" if job.objective.teacher else job.model.quantization)
    return Model(
        name=named.name,
        revision=named.revision,
        quantization=quantization,
        trust_remote_code=job.model.trust_remote_code,
    )


@contextmanager
def errors_of(role: str) -> Iterator[None]:
    """Rewrites errors about `model.name` and `model.revision` to name the keys of `objective.<role>` instead."""
    try:
        yield
    except UserError as error:
        text = str(error).replace("model.name", f"objective.{role}")
        raise UserError(text.replace("model.revision", f"objective.{role}.revision")) from None


def with_second_model_pinned(job: Job, begun: Job | None) -> Job:
    """Pins the teacher's or reference's revision to a commit. A resume keeps the commit of the stored job `begun`."""
    if not (named := job.objective.second_model):
        return job
    role, settings = named[0], second_model_settings(job)
    earlier = begun.objective.second_model if begun else None
    if earlier and earlier[1].name == settings.name and settings.revision is None:
        settings = settings.model_copy(update={"revision": earlier[1].revision})
    with errors_of(role):
        return job.updated({f"objective.{role}.revision": find_model(settings).job_revision})


def frozen_job(job: Job, model: Model, lora: Lora | None) -> Job:
    """Return a job that only scores tokens with `model`. It is not validated, so 4 bits need no adapter."""
    return job.model_copy(update={"model": model, "lora": lora, "objective": ObjectiveSettings(name="sft")})


def can_be_sharded(model: Model) -> bool:
    """Return whether FSDP2 can shard the model's weights, which it cannot do with bitsandbytes' 8-bit ones."""
    return model.quantization != "8bit"
