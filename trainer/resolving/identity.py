"""Works out a job's `RunIdentity` from the files that it names."""

from shardrun.trainer.checkpoint.base_model import fingerprint
from shardrun.trainer.checkpoint.run_identity import CODE, RunIdentity
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import fetch_weights, text_files
from shardrun.trainer.data.examples import PreparedData, read_group
from shardrun.trainer.data.row_encoder import ENCODER_VERSION
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.evaluation.timing import is_best_from_own_hook
from shardrun.trainer.export.sharing import public_name
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.objectives import objective_class
from shardrun.trainer.resolving.second_model import SecondModel
from shardrun.trainer.run.cache import digest, remembered_checksum
from shardrun.trainer.tasks import load_task
from shardrun.trainer.util.user_code import code_checksums


def objective_inputs(job: Job, second: SecondModel | None, ranks: Ranks | None = None) -> dict[str, str]:
    """Identifies the user's code and the second model. With `ranks`, a collective."""
    found = {}
    if job.objective.is_own:
        own, imported = code_checksums(job.objective.name)
        found[CODE + public_name(job.objective.name)] = own
        found |= {f"The objective's imported module {name}": value for name, value in imported.items()}
    if second:
        fetch_weights(second.spec.files)
        parts = fingerprint(second.spec.files, ranks)
        found |= {f"The {second.role}'s {name}": value for name, value in parts.items()}
    return found


def tokenizer_checksums(spec: ModelSpec) -> dict[str, str]:
    """Identifies the tokenizer's files, and a chat template that comes from elsewhere."""
    folder = spec.files.tokenizer_folder
    found = {str(file.relative_to(folder)): remembered_checksum(file) for file in text_files(folder)}
    if spec.settings.chat_template not in (None, "chatml"):
        found["model.chat_template"] = digest(spec.tokenizer.hf.chat_template)
    return found


def score_names(job: Job, data: PreparedData) -> list[str]:
    """The scores that an evaluation gives besides the loss and the hooks'. It tries a user's objective on a row."""
    objective, own = objective_class(job), load_task(job).predictor.score_names
    return [
        *objective.metrics_for(job, read_group(data.train, 0)),
        *(name for name in own if name != "perplexity" or objective.is_cross_entropy),
    ]


def _best_hooks(job: Job, data: PreparedData) -> dict[str, str]:
    own = [hook.name for hook in job.eval.hooks if ":" in hook.name]
    if not own or not is_best_from_own_hook(job, score_names(job, data)):
        return {}
    return {public_name(name): digest(code_checksums(name)) for name in own}


def identify(
    job: Job, spec: ModelSpec, data: PreparedData, second: SecondModel | None, ranks: Ranks | None = None
) -> RunIdentity:
    """The whole identity of a run of this job. With `ranks` it is a collective, in which they share out the reading."""
    return RunIdentity(
        job=job.to_dict(),
        objective_inputs=objective_inputs(job, second, ranks),
        base_model=fingerprint(spec.files, ranks),
        tokenizer=tokenizer_checksums(spec),
        data_fingerprint=data.fingerprint,
        encoder_version=ENCODER_VERSION,
        sources_checksum=data.sources_checksum,
        best_hooks=_best_hooks(job, data),
        files=spec.files,
    )
