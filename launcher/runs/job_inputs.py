"""The local files that a job reads, which no command may delete, move or replace."""

import glob
from collections.abc import Collection, Iterator
from pathlib import Path

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import ADAPTER_CONFIG
from shardrun.trainer.run.files import read_json
from shardrun.trainer.run.outputs import without_outputs
from shardrun.trainer.util.errors import UserError


def _model_files(name: str) -> Iterator[Path]:
    """Yield the files in a model's folder, which may be links, and those of an adapter's base model."""
    folder = Path(name)
    if folder.is_dir():
        yield from folder.iterdir()
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        if isinstance(base, str) and Path(base).is_dir():
            yield from Path(base).iterdir()


def _data_files(source: str) -> list[Path]:
    if Path(source).exists():
        return without_outputs(Path(source).iterdir()) if Path(source).is_dir() else [Path(source)]
    return without_outputs(map(Path, glob.glob(source, recursive=True)))  # noqa: PTH207


def _inputs(job: Job) -> Iterator[tuple[str, Path]]:
    """Yield each path that the job reads, with the key that names it."""
    yield from (("model.name", path) for path in _model_files(job.model.name))
    if job.model.base:
        yield from (("model.base", path) for path in _model_files(job.model.base))
    if second := job.objective.second_model:
        yield from ((f"objective.{second[0]}", path) for path in _model_files(second[1].name))
    named = [("model.chat_template", job.model.chat_template), ("slurm.container", job.slurm.container)]
    named.append(("execution.deepspeed_config", job.execution.deepspeed_config))
    named += [("eval.hooks", hook.name.rpartition(":")[0]) for hook in job.eval.hooks]
    named.append(("objective", job.objective.name.rpartition(":")[0]))
    for split in ("train", "eval", "test"):
        for source in getattr(job.data, split):
            yield from ((f"data.{split}", path) for path in _data_files(source.path))
    for key, text in named:
        if text and (path := Path(text)).exists():
            yield from ((key, each) for each in (path.iterdir() if path.is_dir() else [path]))


def check_inputs_are_spared(job: Job, doomed: Collection[Path], action: str, remedy: str) -> None:
    """Raise `UserError` if the job reads any of the `doomed` files, which `action` is about to delete or replace."""
    # A link is moved, not followed, so only its folder is resolved.
    places = {path.parent.resolve() / path.name for path in doomed}
    for key, path in _inputs(job):
        if {path.resolve(), path.parent.resolve() / path.name} & places:
            raise UserError(f"{action} would replace {path}, which the job reads as {key}. {remedy}")
