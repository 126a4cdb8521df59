"""Gives a run its own copy of the adapter that it starts from or, under `lora.fresh`, that adapter merged."""

from pathlib import Path

from shardrun.trainer.checkpoint.base_model import fingerprint
from shardrun.trainer.checkpoint.run_identity import RunIdentity
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import ModelFiles
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.export.exporter import Export
from shardrun.trainer.export.sharing import lineage
from shardrun.trainer.model.loading.placement import DTYPES
from shardrun.trainer.resolving.second_model import adapter_to_merge
from shardrun.trainer.resolving.starting_model import copy_adapter, named_files, own_files
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import README, RECORD_FILE, Notify, remove_folder, replacing_recorded
from shardrun.trainer.run.progress import activity
from shardrun.trainer.util.file_names import TRAINING_CONFIG


def _merge(job: Job, files: ModelFiles, folder: Path, notify: Notify) -> None:
    own, spec = adapter_to_merge(job, files)
    precision = next((name for name, dtype in DTYPES.items() if dtype == spec.config.dtype), "fp32")
    Export(spec, own, folder, 0, {}, notify, ancestors=lineage(files, job.model.name)).from_export(precision)
    # These would describe a run, and none made this folder.
    for name in (README, TRAINING_CONFIG, "metrics.json"):
        (folder / name).unlink()


def _keep(job: Job, run: RunFolder, stored: RunIdentity | None, notify: Notify) -> None:
    folder = run.starting_model
    if stored is None:
        files = named_files(job)
    elif (folder / RECORD_FILE).is_file():
        return
    else:
        files = own_files(job, run, stored)
        # A run that has no copy yet takes one, unless its adapter has changed, which its resume then refuses.
        if not files.adapter or RunIdentity(base_model=fingerprint(files)).differences(stored):
            return
    if not files.unmerged().adapter:
        remove_folder(folder, run.exported_files(folder), notify)
        return
    # A merged model no longer shows which adapter it was made from, and a sweep compares that between its runs.
    source = {"base_model": fingerprint(files.unmerged())} if files.to_merge else {}
    with (
        activity("Keeping the starting adapter"),
        replacing_recorded(folder, run.exported_files(folder), source, notify) as draft,
    ):
        if files.to_merge:
            _merge(job, files, draft, notify)
        else:
            copy_adapter(files, job.model.name, draft)


def keep_starting_model(job: Job, stored: RunIdentity | None, ranks: Ranks, notify: Notify) -> ModelFiles:
    """Returns the files that the run trains from, once rank 0 has written any `starting_model/`. A collective.

    `stored` is the identity in the run's checkpoints, if it has any.
    """
    run = RunFolder.of(job)
    if ranks.is_main:
        _keep(job, run, stored, notify)
    ranks.barrier()
    return own_files(job, run, stored)
