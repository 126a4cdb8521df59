"""`shardrun sweep`: locks the folder, checks every run, then runs the rounds here or queues them on Slurm."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from shardrun.launcher.cluster.allocation import current_site
from shardrun.launcher.cluster.batch_script import with_plain_options
from shardrun.launcher.cluster.submitting import submit
from shardrun.launcher.runs.claiming import Claim
from shardrun.launcher.runs.preflight import OUTPUT_REMEDY, CheckedJob, check_output, preflight
from shardrun.launcher.runs.starting_point import checkpoint_to_resume
from shardrun.launcher.runs.status import LIVE, Status
from shardrun.launcher.sweeps.folder import SweepFolder, SweepRecord
from shardrun.launcher.sweeps.gpus import GpuPool
from shardrun.launcher.sweeps.grid import Grid, as_text
from shardrun.launcher.sweeps.local import LocalSweep
from shardrun.launcher.sweeps.on_slurm import advance
from shardrun.launcher.sweeps.rounds import next_round
from shardrun.launcher.sweeps.status import sweep_status
from shardrun.slurm.allocation import current_allocation
from shardrun.trainer.checkpoint.base_model import fingerprint
from shardrun.trainer.checkpoint.run_identity import RunIdentity
from shardrun.trainer.config.identity import changed_keys
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import fetch_weights
from shardrun.trainer.evaluation.timing import is_greater_better
from shardrun.trainer.resolving.starting_model import is_fresh
from shardrun.trainer.run.disk import writing_to
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import RECORD_FILE, Notify, Record, print_note, read_record
from shardrun.trainer.run.progress import activity, counted
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.text_table import visible

# Long enough for the ranks of a killed sweep to notice and leave.
_PATIENCE_SECONDS = 10
_CHANGE_THE_LOSS = ("objective", "task", "model.name", "model.chat_template", "data.")
_KEEP_THE_LOSS = ("data.shuffle", "data.max_samples", "data.train.weight")


def _changes(record: SweepRecord, grid: Grid) -> list[str]:
    """List the differences between the requested sweep and the stored one that rule out a resume."""
    if record.overrides != grid.overrides:
        swept = {
            key: list(dict.fromkeys(as_text(run[key]) for run in record.overrides))
            for key in record.overrides[0]
        }
        return ["it swept " + " ".join(f"{key}=[{','.join(values)}]" for key, values in swept.items())]
    old, new = Job.model_validate(record.job), grid.jobs[0]
    lengths = {
        f"train.{key}": (getattr(old.train, key), getattr(new.train, key)) for key in ("epochs", "max_steps")
    }
    return changed_keys(old, new) + [
        f"{key} (was {as_text(was)}, now {as_text(now)})" for key, (was, now) in lengths.items() if was != now
    ]


def _claim(sweep: SweepFolder, held: ExitStack) -> None:
    """Lock the folder, or raise `UserError` if its sweep or one of its runs is still going."""
    refusal = f"{sweep.path} is in use by a sweep that is still going. End it with `shardrun stop`."
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while sweep.record_file.exists() and sweep_status(sweep)["state"] in LIVE:
        if sweep.lock().is_held() or sweep.read().slurm_job_id or time.monotonic() > deadline:
            raise UserError(refusal)
        time.sleep(0.2)
    if not (lock := sweep.lock()).acquire(1):
        raise UserError(refusal)
    held.callback(lock.release)


def _warn_of_scores(grid: Grid, notify: Notify) -> None:
    metric = grid.jobs[0].eval.best or "loss"
    keys = [
        key for key in grid.overrides[0] if key.startswith(_CHANGE_THE_LOSS) and key not in _KEEP_THE_LOSS
    ]
    if keys and metric.removeprefix("eval_").startswith(("loss", "perplexity")):
        notify(
            f"warning: {keys[0]} may change what the held-out {metric} measures, and the runs are ranked by it. "
            "Set data.eval, and eval.best to a score that they share, such as a hook's."
        )


def _check_begun(job: Job, checkpoint: Path | None, notify: Notify) -> CheckedJob:
    """Check that a started run can resume unchanged. Otherwise its scores cannot be compared with the others'."""
    run, checked = RunFolder.of(job), preflight(job, checkpoint, notify=notify)
    stored = RunIdentity.of_run(run)
    if checkpoint is None and not stored.corrections_for(job.task, checked.resolved.data):
        RunIdentity(data_fingerprint=checked.resolved.data.fingerprint).check(stored, run.path)
    return checked


def _check_same_start(checked: CheckedJob, grid: Grid) -> None:
    """Check that a new run would start from the same adapter as the sweep's earlier runs did."""
    files = checked.resolved.spec.files.unmerged()
    fetch_weights(files)
    now, model = RunIdentity(base_model=fingerprint(files), files=files), checked.job.model
    for job in grid.jobs:
        if (job.model.name, job.model.base) != (model.name, model.base):
            continue
        stored = RunIdentity.of_run(run := RunFolder.of(job))
        if is_fresh(job) and stored.base_model:
            stored = RunIdentity.stored_in(read_record(run.starting_model / RECORD_FILE) or Record())
        now.check(stored, run.path)


def _check_runs(
    grid: Grid, restart: bool, pool: GpuPool | None, notify: Notify
) -> tuple[dict[int, int | None], dict[int, str]]:
    """Check each run as `train` would. Raises `UserError` if a started run's inputs have changed or are gone.

    Returns two dicts by run index: the GPUs that each valid, unfinished run needs, and why each invalid run is refused.
    """
    needed: dict[int, int | None] = {}
    refused: dict[int, str] = {}

    @contextmanager
    def going_on_without(index: int, finished: bool) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if not finished:
                refused[index] = str(error)

    with activity("Checking the runs"):
        for index, job in counted(enumerate(grid.jobs), len(grid.jobs), "runs"):
            run, checkpoint, checked = RunFolder.of(job), None, None
            finished = not restart and run.read_status().get("state") == "finished"
            with going_on_without(index, finished):
                check_output(job, restart)
                checkpoint = checkpoint_to_resume(run, restart, None)
            if checkpoint or finished:
                checked = _check_begun(job, checkpoint, notify)
            if finished or index in refused:
                continue
            with going_on_without(index, finished):
                checked = checked or preflight(job, None, notify=notify)
                needed[index] = pool.needed_by(checked) if pool else None
            if checked and not checkpoint and checked.resolved.spec.files.unmerged().adapter and not restart:
                _check_same_start(checked, grid)
            if checked and checked.resolved.data.eval is None:
                raise UserError(
                    "A sweep needs rows to score, and none are held out. Set data.eval or data.eval_size."
                )
    if len(refused) == len(grid.jobs):
        raise UserError(refused[0])
    return needed, refused


def _check_has_no_strangers(sweep: SweepFolder, grid: Grid) -> None:
    """Refuse an existing run that this sweep did not create, in a folder that one of its runs would use."""
    own = len(sweep.read().overrides) if sweep.record_file.exists() else 0
    for run in map(sweep.run, range(own, len(grid.jobs))):
        if run.job_file.is_file():
            raise UserError(
                f"output: {run.path} holds a run that is not this sweep's. Move it away, or set another `output`."
            )


def _clear(sweep: SweepFolder, grid: Grid) -> None:
    """Delete the sweep's runs as `train --restart` does, after checking that no new job reads their files."""
    count = max(len(grid.jobs), len(sweep.read().overrides) if sweep.record_file.exists() else 0)
    runs = [run for run in map(sweep.run, range(count)) if run.holds_a_run()]
    for run in runs:
        for job in grid.jobs:
            check_output(job.model_copy(update={"output": str(run.path)}), restart=True)
    for run in runs:
        with Claim(run) as claim:
            claim.take(clear=True)


def _queue(sweep: SweepFolder, grid: Grid, indices: list[int], notify: Notify) -> None:
    """Write each run's batch script, for all its rounds, and queue the first round."""
    refused = {}
    with activity("Writing the batch scripts"):
        for index in counted(indices, len(indices), "runs"):
            try:
                submit(grid.jobs[index], queue=False, notify=notify)
            except UserError as error:
                refused[index] = str(error)
                sweep.give_up(index, str(error))
    if refused and len(refused) == len(indices):
        raise UserError(refused[indices[0]])
    for index, reason in refused.items():
        notify(f"warning: The sweep goes on without {grid.title(index)}. {reason}")
    try:
        advance(sweep)
    except UserError as error:
        sweep.update(error=f"The round could not be queued. {error}")
        raise


def run_sweep(
    grid: Grid, *, stops_early: bool = True, restart: bool = False, on_slurm: bool | None = None
) -> Status:
    """Run or resume a sweep to its end or, on Slurm, until its jobs are queued. Returns its status.

    If `on_slurm` is None, Slurm is used when the job names a partition and this is a login node.
    """
    sweep, first = SweepFolder(grid.output), grid.jobs[0]
    notify: Notify = cache(lambda text: print_note(visible(text)))  # Most notes would come from every run.
    if on_slurm is None:
        on_slurm = bool(first.slurm.partition and shutil.which("sbatch")) and current_allocation() is None
    if first.export.hub:
        notify("note: A sweep pushes nothing. Push its best run with `shardrun export RUN --hub OWNER/NAME`.")
    grid = Grid(grid.output, grid.overrides, [job.updated({"export.hub": None}) for job in grid.jobs])
    with writing_to(sweep.path, OUTPUT_REMEDY), ExitStack() as held:
        if RunFolder(sweep.path).holds_a_run():
            raise UserError(
                f"output: {sweep.path} holds a run, and a sweep needs a folder of its own. Set another."
            )
        if is_known := sweep.record_file.exists():
            _claim(sweep, held)
        _check_has_no_strangers(sweep, grid)
        if is_known and not restart:
            if changes := _changes(old := sweep.read(), grid):
                raise UserError(
                    f"{sweep.path} holds another sweep: {'; '.join(changes)}. "
                    "Undo that to resume, set another `output`, or pass --restart to delete its runs."
                )
            if stops_early and not old.stops_early:
                notify("note: This sweep was given --all before, so it stops no run early.")
            stops_early = stops_early and old.stops_early
            if stops_early == old.stops_early and not old.failures and not next_round(sweep).pending:
                _check_runs(grid, restart, None, notify)
                return sweep_status(sweep)
        _warn_of_scores(grid, notify)
        pool = None if on_slurm else GpuPool(current_site(debug=False))
        needed, refused = _check_runs(grid, restart, pool, notify)
        if not is_known:
            _claim(sweep, held)
        if restart:
            _clear(sweep, grid)
        sweep.write(_new_record(grid, stops_early, refused, on_slurm))
        sweep.stop_file.unlink(missing_ok=True)
        for index, reason in refused.items():
            notify(f"warning: The sweep goes on without {grid.title(index)}. {reason}")
        if pool:
            LocalSweep(sweep, grid, pool, needed, notify).run()
        else:
            _queue(sweep, grid, list(needed), notify)
    return sweep_status(sweep)


def _new_record(grid: Grid, stops_early: bool, failures: dict[int, str], on_slurm: bool) -> SweepRecord:
    first = grid.jobs[0]
    return SweepRecord(
        job=(with_plain_options(first) if on_slurm else first).to_dict(),
        overrides=grid.overrides,
        metric=first.eval.best or "loss",
        greater_is_better=is_greater_better(first.eval),
        stops_early=stops_early,
        failures=failures,
    )
