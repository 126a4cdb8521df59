"""`shardrun submit`: check, size, plan and fetch on the login node, then queue."""

from __future__ import annotations

import os
import shlex
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shardrun.launcher.batch_script import script_for, time_limit, with_plain_options
from shardrun.launcher.claiming import Claim
from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.plan_only import check_folder, noting_assumed_length, why_no_data
from shardrun.launcher.preflight import Checked, check_disk, check_extras, fetch_model, preflight
from shardrun.launcher.requeueing import PlannedFor, Record, write_record
from shardrun.launcher.run_files import write_run_files
from shardrun.launcher.sizing import Request, choose_request, possible_requests
from shardrun.launcher.slurm_runs import slurm_log
from shardrun.launcher.starting_point import checkpoint_to_resume, start_from
from shardrun.slurm.commands import SlurmError
from shardrun.slurm.jobs import check_script, submit_script
from shardrun.slurm.partitions import read_partition
from shardrun.slurm.script import Script, log_pattern, refuse_secrets, render
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.fallback import with_fallback
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.config.run_folder import RunFolder, write_text
from shardrun.trainer.model.files import find_model, has_weights
from shardrun.trainer.tasks import load_task

if TYPE_CHECKING:
    from shardrun.trainer.data.examples import DataFacts
    from shardrun.trainer.tasks.base import Task

_ASKED = ("partition", "account", "qos", "constraint", "nodes", "gres", "cpus-per-task", "mem", "time")


@dataclass(frozen=True)
class Submission:
    run: Path
    script: Path
    job_id: str | None
    """None after a dry run."""
    plan: Plan

    def to_dict(self) -> dict[str, object]:
        paths = {"run": str(self.run), "script": str(self.script)}
        return asdict(self) | paths | {"plan": self.plan.model_dump(mode="json")}

    def describe(self) -> str:
        run = shlex.quote(str(self.run))
        if self.job_id is None:
            command = shlex.join(["sbatch", str(self.script)])
            return f"Slurm accepts the script. Nothing is queued. To queue it:\n  {command}"
        commands = (f"status {run}", f"logs --follow {run}", f"stop {run}")
        return "\n  shardrun ".join([f"Submitted job {self.job_id} to {self.plan.hardware}.", *commands])


def _sized_plan(
    task: Task, facts: DataFacts | None, kinds: list[list[Request]], limit: int | None, afresh: bool
) -> tuple[Request, Plan]:
    from shardrun.launcher.planning import plan_workload, require_fit, workload_of

    task.job, reasons = (task.job, {}) if afresh else with_fallback(task.job)
    work = workload_of(task, facts)
    request, plan = choose_request(work, kinds, limit)
    if not plan.fits:
        require_fit(plan_workload(task, work, request.hardware))
    return request, plan.model_copy(update={"reasons": plan.reasons | reasons})


def _accepted_text(script: Script) -> str:
    text = render(script)
    refuse_secrets(text, os.environ)
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder) / "job.sbatch"
        draft.write_text(text, encoding="utf-8")
        try:
            check_script(draft, script.options)
        except SlurmError as error:
            asked = " ".join(f"--{name}={script.options[name]}" for name in _ASKED if name in script.options)
            raise UserError(
                f"Slurm would not start this job. {error}\nIt asks for {asked}. "
                "Change that with slurm.account, slurm.qos, slurm.time, slurm.gpus or slurm.sbatch."
            ) from None
    return text


def submit(
    job: Job,
    *,
    dry_run: bool = False,
    hardware: Hardware | None = None,
    restart: bool = False,
    start: Path | None = None,
) -> Submission:
    """A dry run downloads no weights, and gets by without data or a tokenizer, as `plan` does."""
    job, run = with_plain_options(job), RunFolder.of(job)
    if dry_run and (restart or start):
        raise UserError("--dry-run leaves checkpoints alone, so it cannot go with --restart or --from.")
    run.check_is_ours()
    log_pattern(job.output)
    refuse_secrets("\n".join(job.slurm.setup), os.environ)
    partition = read_partition(job.slurm.partition)
    if partition.state in ("INACTIVE", "DRAIN"):
        raise UserError(f"Partition {partition.name} takes no jobs now. Set slurm.partition to another.")
    limit, kinds = time_limit(job, partition), possible_requests(job, partition, hardware)
    with Claim(run) as claim:
        checked: Checked | None = None
        files = find_model(job.model)
        if (unread := why_no_data(job, files)) and dry_run:
            check_folder(run, job)
            task, facts = load_task(job), None
        else:
            checked = preflight(job, checkpoint_to_resume(run, restart, start))
            job, task, facts = checked.job, checked.task, checked.facts

        from shardrun.launcher.planning import print_plan

        request, plan = _sized_plan(task, facts, kinds, limit, afresh=restart)
        plan = noting_assumed_length(plan, None if checked else unread)
        script = script_for(job, plan, request, limit, fetched=not dry_run or has_weights(files.folder))
        text = _accepted_text(script)
        print_plan(plan, brief=True)
        if not job.slurm.container:
            check_extras(job, plan.backend)
        if checked and not dry_run:
            check_disk(job, plan)
            fetch_model(checked, plan)
        elif not checked:
            print(f"note: {plan.reasons['longest_example']}", file=sys.stderr)
        claim.take(clear=restart)
        write_run_files(run, job, plan)
        if start:
            start_from(run, start)
        write_text(run.sbatch_file, text)
        write_record(run, Record(planned_for=PlannedFor.of(request.hardware)))
        slurm_log(run).parent.mkdir(exist_ok=True)
        if dry_run:
            return Submission(run.path, run.sbatch_file, None, plan)
        # The job waits for the launcher's lock, so it cannot write its status before this does.
        job_id = submit_script(run.sbatch_file, script.options)
        run.update_status(
            state="queued",
            stage=None,
            error=None,
            slurm_job_id=job_id,
            step=run.read_status().get("step", 0),
            total_steps=plan.total_steps,
            asked_revision=checked and checked.asked_revision,
        )
    return Submission(run.path, run.sbatch_file, job_id, plan)
