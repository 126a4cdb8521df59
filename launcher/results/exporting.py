"""`shardrun export`: writing and pushing the adapter, merged model or GGUF file of `final/` or a checkpoint."""

from __future__ import annotations

import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from shardrun.launcher.results import models
from shardrun.launcher.results.gguf.llama_cpp import find_llama_cpp
from shardrun.launcher.results.models import Exportable
from shardrun.launcher.runs.job_inputs import check_inputs_are_spared
from shardrun.launcher.runs.preflight import check_can_be_pushed
from shardrun.trainer.checkpoint.folder import DamagedCheckpoint, saved_steps
from shardrun.trainer.checkpoint.run_identity import RunIdentity, check_same_job
from shardrun.trainer.config.job import Job, Precision
from shardrun.trainer.config.model_files import ADAPTER_CONFIG
from shardrun.trainer.export.hub import PushError, check_push, push, warn_of_quota
from shardrun.trainer.export.sharing import read_lineage, shareable
from shardrun.trainer.run.checksums import file_checksum
from shardrun.trainer.run.disk import writing_to
from shardrun.trainer.run.files import read_json, write_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import README, RECORD_FILE, read_record, replacing_recorded
from shardrun.trainer.run.progress import activity
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.file_names import TRAINING_CONFIG
from shardrun.trainer.util.text_table import visible

if TYPE_CHECKING:
    from shardrun.launcher.results.gguf.exporting import GgufExport

_REMEDY = "Free some space, or give --out another folder."
_GGUF_DTYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}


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
    dtype: str | None = None
    """The dtype of a full model's weights, also as the input of a GGUF conversion. None means the run's dtype."""


def _check_target(run: RunFolder, job: Job, folder: Path) -> None:
    """Refuse a folder that belongs to a run, holds anything but an export, or holds the job's inputs."""
    place = folder.resolve()
    runs = [run, *(RunFolder(parent) for parent in place.parents if (parent / "job.yaml").is_file())]
    for owner in filter(RunFolder.holds_a_run, runs):
        own = (owner.final.resolve(), owner.starting_model.resolve())
        if place in own or place.is_relative_to(owner.checkpoints.resolve()):
            raise UserError(f"--out: {folder} belongs to the run in {owner.path}. Give another folder.")
    if place.exists() and not place.is_dir():
        raise UserError(f"--out: {folder} is a file. Give a folder.")
    files = run.exported_files(place)
    if TRAINING_CONFIG not in files and any(".partial-" not in path.name for path in place.glob("*")):
        raise UserError(f"--out: {folder} is not empty, and is no earlier export. Give a new folder.")
    check_inputs_are_spared(job, [place / name for name in files], "The export", "Give --out another folder.")


def _source(run: RunFolder, job: Job, name: str | None) -> Exportable | None:
    """Return the checkpoint to export, or None to export `final/` itself.

    A finished run is exported from `final/` if its checkpoint is gone or damaged, or if its base model or its chat
    template has changed since.
    """
    if name or not models.is_finished(run):
        return Exportable.checked(job, models.find_checkpoint(run, name))
    if (step := models.final_step(run)) not in saved_steps(run):
        return None
    try:
        checkpoint = models.find_checkpoint(run, str(step))
    except DamagedCheckpoint as damage:
        print(f"warning: {damage.finding} final/ is used instead.", file=sys.stderr)
        return None
    check_same_job(checkpoint.folder, checkpoint.state, job)
    try:
        return Exportable.checked(job, checkpoint)
    except UserError as error:
        # `job_for_result` raises for an adapter whose base has changed.
        with models.job_for_result(run, job, None, base=False):
            print(f"warning: {str(error).partition('. ')[0]}. final/ is used instead.", file=sys.stderr)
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
    write_json(folder / TRAINING_CONFIG, shareable(read_json(run.final / TRAINING_CONFIG)))
    print("note: The export is a copy of final/, so its logits are not compared again.", file=sys.stderr)


def _convert_final(run: RunFolder, job: Job, precision: str | None, folder: Path) -> None:
    """Write `final/` as a full model, merged if it is an adapter."""
    from shardrun.trainer.export.exporter import Export
    from shardrun.trainer.resolving.job import resolve_model

    with models.job_for_result(run, job, None, base=False) as loaded:
        spec, plan = resolve_model(loaded, models.label_names(run)), run.read_plan()
        if not spec.files.adapter and precision == "fp32" and plan and plan.precision != precision:
            print("note: Only final/ is left, so fp32 holds no more than its 16 bits.", file=sys.stderr)
        step, ancestors = models.final_step(run) or 0, read_lineage(run.final)
        export = Export(
            spec, job, folder, step, models.scores_at(run, step), precision=precision, ancestors=ancestors
        )
        export.from_export(plan.precision if plan else "fp32")


def _write_safetensors(
    run: RunFolder, job: Job, source: Exportable | None, merge: bool, precision: str | None, folder: Path
) -> None:
    if source:
        source.write(run, folder, merge, precision=precision)
    elif precision or (merge and (run.final / ADAPTER_CONFIG).exists()):
        _convert_final(run, job, precision, folder)
    else:
        _copy_final(run, folder)


def _checked_dtype(job: Job, request: ExportRequest, gguf: GgufExport | None) -> str | None:
    """Return the dtype that the full model is to be rounded to, or None for the run's."""
    asked = request.dtype and request.dtype.lower()
    if asked not in (None, *get_args(Precision)):
        raise UserError(f"--dtype: there is no {request.dtype!r}. Use {', '.join(get_args(Precision))}.")
    if asked and job.lora and not (request.merge or job.export.merge or gguf):
        raise UserError("--dtype is for a full model, and an adapter is always stored in fp32. Add --merge.")
    # The converter would round to the nearest value, which loses a small update.
    of_type = _GGUF_DTYPES.get(gguf.kind) if gguf else None
    if asked and of_type not in (None, asked):
        raise UserError(f"--gguf {request.gguf} holds {of_type} weights, not {asked}. Leave out --dtype.")
    return asked or of_type


def _gguf_export(job: Job, request: ExportRequest) -> GgufExport | None:
    """Find llama.cpp and check the GGUF type before any slow work starts. Returns None without --gguf."""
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
    out, precision = request.out, _checked_dtype(job, request, gguf)
    if out:
        with writing_to(out, _REMEDY):
            _check_target(run, job, out)
    source, merge = _source(run, job, request.checkpoint), request.merge or bool(request.dtype)
    suffix = f"-{gguf.kind}" if gguf else "-merged" if merge and job.lora else ""
    suffix += f"-{precision}" if request.dtype else ""
    name = (source.checkpoint.folder.name if source else "final") + suffix
    folder = out.absolute() if out else run.path / "exports" / name
    identity = RunIdentity.stored_in(source.checkpoint.state) if source else models.stored_identity(run)
    with writing_to(folder, _REMEDY):
        if not out:
            _check_target(run, job, folder)
        with replacing_recorded(folder, run.exported_files(folder), identity.as_fields()) as draft:
            if gguf:
                gguf.write(draft, partial(_write_safetensors, run, job, source, True, precision))
            else:
                _write_safetensors(run, job, source, merge, precision, draft)
    return folder


def export_run(run: RunFolder, request: ExportRequest) -> Path:
    """Export a run's model as asked, push it to the Hub if asked, and return its folder.

    If the run is finished and no option changes the output, nothing is written: `final/` is the export.
    """
    job = models.job_of(run, {"export.hub": request.hub} if request.hub else {})
    pushes, gguf = request.push or request.hub is not None, _gguf_export(job, request)
    if pushes and job.export.hub is None:
        raise UserError("--push needs a repository. Pass --hub OWNER/NAME.")
    private = job.export.private and not request.public
    finished = run.has_final and run.read_status().get("state") == "finished"
    is_final = finished and not (request.out or request.checkpoint or request.merge or request.dtype or gguf)
    if pushes:
        merges = job.export.merge if is_final else bool(request.merge or request.dtype or gguf)
        check_can_be_pushed(job, merges, "Add --merge")
    quota = check_push(job.export.hub, private) if pushes and job.export.hub else None
    if is_final:
        models.verify_final(run)
        folder, own = run.final, None
    else:
        folder = _write(run, job, request, gguf)
        own = run.exported_files(folder)
    print(f"The export is in {visible(str(folder))}")
    if pushes and job.export.hub:
        if private:
            warn_of_quota(sum(file.lstat().st_size for file in folder.rglob("*")), quota)
        try:
            print(f"Pushed to {push(folder, job.export.hub, private, own)}")
        except PushError as error:
            raise SystemExit(f"error: {error}") from None
    return folder
