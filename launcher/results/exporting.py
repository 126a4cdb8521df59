"""`shardrun export`: writing and pushing the adapter, merged model or GGUF file of `final/` or a checkpoint."""

from __future__ import annotations

import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shardrun.launcher.results import models
from shardrun.launcher.results.gguf.llama_cpp import find_llama_cpp
from shardrun.launcher.results.models import Checkpoint
from shardrun.launcher.runs.job_inputs import check_inputs_are_spared
from shardrun.trainer.checkpoint.folder import DamagedCheckpoint, saved_steps
from shardrun.trainer.checkpoint.hub import PushError, check_push, push, warn_of_quota
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.text_table import visible
from shardrun.trainer.run.checksums import file_checksum
from shardrun.trainer.run.disk import writing_to
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import README, RECORD_FILE, read_record, replacing_recorded
from shardrun.trainer.run.progress import activity
from shardrun.trainer.run.unrecorded import EXPORT_MARK

if TYPE_CHECKING:
    from shardrun.launcher.results.gguf.exporting import GgufExport

_REMEDY = "Free some space, or give --out another folder."


@dataclass(frozen=True)
class ExportRequest:
    """The options of `shardrun export`."""

    out: Path | None = None
    merge: bool = False
    checkpoint: str | None = None
    gguf: str | None = None
    """The type of a GGUF file, such as Q8_0. None for safetensors."""
    llama_cpp: Path | None = None
    checks_gguf: bool = True
    push: bool = False
    hub: str | None = None
    public: bool = False


def _check_target(run: RunFolder, job: Job, folder: Path) -> None:
    """Refuse a folder that is a run's own, that holds something other than an export, or that the job reads."""
    place = folder.resolve()
    runs = [run, *(RunFolder(parent) for parent in place.parents if (parent / "job.yaml").is_file())]
    for owner in filter(RunFolder.holds_a_run, runs):
        if place == owner.final.resolve() or place.is_relative_to(owner.checkpoints.resolve()):
            raise UserError(f"--out: {folder} belongs to the run in {owner.path}. Give another folder.")
    if place.exists() and not place.is_dir():
        raise UserError(f"--out: {folder} is a file. Give a folder.")
    files = run.exported_files(place)
    if EXPORT_MARK not in files and any(".partial-" not in path.name for path in place.glob("*")):
        raise UserError(f"--out: {folder} is not empty, and is no earlier export. Give a new folder.")
    check_inputs_are_spared(job, [place / name for name in files], "The export", "Give --out another folder.")


def _source(run: RunFolder, name: str | None) -> Checkpoint | None:
    """Return the checkpoint to export, or None for `final/`, if the one that it came from is gone or damaged."""
    if name or not models.is_finished(run):
        return models.find_checkpoint(run, name)
    if (step := models.final_step(run)) in saved_steps(run):
        try:
            return models.find_checkpoint(run, str(step))
        except DamagedCheckpoint as damage:
            print(f"warning: {damage.finding} final/ is used instead.", file=sys.stderr)
    return None


def _copy_final(run: RunFolder, folder: Path) -> None:
    models.verify_final(run)
    recorded = read_record(run.final / RECORD_FILE)
    names = [*recorded.files, README] if recorded else [path.name for path in run.final.iterdir()]
    for name in (name for name in names if name != RECORD_FILE and (run.final / name).is_file()):
        (folder / name).parent.mkdir(exist_ok=True)
        if file_checksum(shutil.copyfile(run.final / name, folder / name)) != file_checksum(run.final / name):
            raise UserError(
                f"The copy of {run.final / name} differs from it. Give --out a folder on another disk."
            )
    print("note: The export is a copy of final/, so its logits are not compared again.", file=sys.stderr)


def _merge_final(run: RunFolder, job: Job, folder: Path) -> None:
    from shardrun.trainer.checkpoint.export import Export
    from shardrun.trainer.tasks import model_spec, with_labels

    with models.job_for_result(run, job, None, base=False) as loaded:
        spec, plan = with_labels(loaded, model_spec(loaded), models.label_names(run)), run.read_plan()
        step = models.final_step(run) or 0
        Export(spec, job, folder, step, models.scores_at(run, step)).from_adapter(
            plan.precision if plan else "fp32"
        )


def _write_safetensors(
    run: RunFolder, job: Job, source: Checkpoint | None, merge: bool, folder: Path
) -> None:
    if source:
        models.export_to(run, job, source, folder, merge)
    elif merge and (run.final / "adapter_config.json").exists():
        _merge_final(run, job, folder)
    else:
        _copy_final(run, folder)


def _gguf_export(job: Job, request: ExportRequest) -> GgufExport | None:
    """Find llama.cpp and check the type, if a GGUF file is asked for. This takes no time."""
    if request.gguf is None:
        if request.llama_cpp or not request.checks_gguf:
            raise UserError("--llama-cpp and --no-check go with --gguf TYPE. Add that, or leave them out.")
        return None
    if not (job.traits.causal and job.traits.generates):
        raise UserError(f"--gguf is for causal-lm, not {job.task}. Leave it out to export safetensors.")
    tools = find_llama_cpp(request.llama_cpp, with_server=request.checks_gguf)
    kind = tools.checked_type(request.gguf)

    with activity("Exporting"):  # The import takes seconds.
        from shardrun.launcher.results.gguf.exporting import GgufExport

    return GgufExport(job, kind, tools)


@activity("Exporting")
def _write(run: RunFolder, job: Job, request: ExportRequest, gguf: GgufExport | None) -> Path:
    """Write a checked export, and return its folder."""
    out = request.out
    if out:
        with writing_to(out, _REMEDY):
            _check_target(run, job, out)
    source = _source(run, request.checkpoint)
    suffix = f"-{gguf.kind}" if gguf else "-merged" * (request.merge and job.lora is not None)
    name = (source.folder.name if source else "final") + suffix
    folder = out.absolute() if out else run.path / "exports" / name
    base_model = source.state.base_model if source else models.trained_from(run)
    with writing_to(folder, _REMEDY):
        if not out:
            _check_target(run, job, folder)
        with replacing_recorded(folder, run.exported_files(folder), base_model) as draft:
            if gguf:
                gguf.write(draft, partial(_write_safetensors, run, job, source, True))
            else:
                _write_safetensors(run, job, source, request.merge, draft)
    return folder


def export_run(run: RunFolder, request: ExportRequest) -> Path:
    """Export a run's model as asked, push it to the Hub if asked, and return its folder.

    For a finished run of which nothing else is asked, `final/` is already the export.
    """
    job = models.job_of(run, {"export.hub": request.hub} if request.hub else {})
    pushes, gguf = request.push or request.hub is not None, _gguf_export(job, request)
    if pushes and job.export.hub is None:
        raise UserError("--push needs a repository. Pass --hub OWNER/NAME.")
    quota = check_push(job.export.hub) if pushes and job.export.hub else None
    finished = run.has_final and run.read_status().get("state") == "finished"
    if finished and not (request.out or request.checkpoint or request.merge or gguf):
        models.verify_final(run)
        folder, own = run.final, None
    else:
        folder = _write(run, job, request, gguf)
        own = run.exported_files(folder)
    print(f"The export is in {visible(str(folder))}")
    if pushes and job.export.hub:
        if private := job.export.private and not request.public:
            warn_of_quota(sum(file.lstat().st_size for file in folder.rglob("*")), quota)
        try:
            print(f"Pushed to {push(folder, job.export.hub, private, own)}")
        except PushError as error:
            raise SystemExit(f"error: {error}") from None
    return folder
