"""The model that a run starts from. A run keeps its own copy of an adapter, so that it outlives its parent.

`starting_model/` in the run folder holds that copy or, under `lora.fresh`, the adapter merged into its base.
"""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shardrun.trainer.checkpoint.folder import DamagedCheckpoint, read_state, step_folders
from shardrun.trainer.checkpoint.index import WEIGHTS, read_index
from shardrun.trainer.checkpoint.run_identity import RunIdentity
from shardrun.trainer.config.job import Job, Model
from shardrun.trainer.config.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MERGED_BASE,
    ModelFiles,
    find_model,
    is_held_by_a_run,
    text_files,
)
from shardrun.trainer.export.sharing import lineage, write_lineage
from shardrun.trainer.run.files import link_or_copy, write_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.migrations import files_as_begun
from shardrun.trainer.run.ownership import RECORD_FILE
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.file_names import TRAINING_CONFIG


def is_fresh(job: Job) -> bool:
    return bool(job.lora and job.lora.fresh)


def has_begun(run: RunFolder) -> bool:
    """Whether the run has trained anything that is still there."""
    return bool(step_folders(run.checkpoints)) or run.has_final


def named_files(job: Job) -> ModelFiles:
    """The files that `model.name` names now, which a new run starts from."""
    files = find_model(job.model)
    if not is_fresh(job):
        return files
    if not files.adapter:
        raise UserError(
            f"lora.fresh is for an adapter's folder, and {job.model.name} is a full model. Remove it."
        )
    return replace(files, adapter=None, to_merge=files.adapter)


def own_files(job: Job, run: RunFolder, stored: RunIdentity | None) -> ModelFiles:
    """The files that this run trains from: its own copy if it has one. `stored` is None if it has not begun."""
    if (run.starting_model / RECORD_FILE).is_file():
        files = find_model(Model(name=str(run.starting_model)))
        return replace(files, job_revision=job.model.revision, begun=stored is not None)
    if is_fresh(job):
        raise UserError(
            f"{run.starting_model} is gone, and it held the model beneath this run's adapter. Restore it, or train "
            "with --restart."
        )
    files = find_model(job.model)
    return files_as_begun(files, stored.base_model) if stored else files


def starting_files(job: Job, run: RunFolder | None) -> ModelFiles:
    """Finds the job's model. If `run` has already begun from that model, these are the files that it began from."""
    if run and has_begun(run) and run.job_file.is_file():
        own = run.read_job()
        if (own.model.name, own.model.base, is_fresh(own)) == (job.model.name, job.model.base, is_fresh(job)):
            return own_files(job, run, RunIdentity.of_run(run))
    return named_files(job)


def adapted_layers(run: RunFolder) -> frozenset[str]:
    """The paths of the layers that have adapters in the run's checkpoints. Empty if none can be read."""
    for folder in reversed(step_folders(run.checkpoints).values()):
        with suppress(DamagedCheckpoint):
            entries = read_index(folder, read_state(folder))
            names = (
                entry.removeprefix(f"{WEIGHTS}base_model.model.")
                for entry in entries
                if entry.startswith(WEIGHTS)
            )
            return frozenset(name.partition(".lora_A.")[0] for name in names if ".lora_A." in name)
    return frozenset()


def copy_adapter(files: ModelFiles, name: str, folder: Path) -> None:
    """Writes the adapter into an empty folder, with its tokenizer, overrides and lineage, and its base pinned."""
    assert files.adapter
    own = [files.adapter / ADAPTER_WEIGHTS, files.adapter / "config.json", *files.adapter.glob("*.py")]
    for file in (*own, *text_files(files.adapter)):
        if file.is_file():
            (target := folder / file.relative_to(files.adapter)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
    if is_held_by_a_run(files.name):  # It would go with that run.
        hidden = shutil.ignore_patterns(".*", RECORD_FILE)
        shutil.copytree(files.folder, folder / MERGED_BASE, ignore=hidden, copy_function=link_or_copy)
    base = {"base_model_name_or_path": files.name if files.revision else str(files.folder.absolute())}
    write_json(folder / ADAPTER_CONFIG, files.adapter_config() | base | {"revision": files.revision})
    write_json(folder / TRAINING_CONFIG, {"model": {"config": files.overrides}})
    write_lineage(folder, lineage(files, name))
