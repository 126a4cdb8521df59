"""`shardrun submit`: checks, sizes and plans a job on the login node, downloads what it needs, and queues it."""

from __future__ import annotations

import os
import shlex
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shardrun.launcher.cluster.batch_script import script_for, time_limit, with_plain_options
from shardrun.launcher.cluster.queueing import queue_run
from shardrun.launcher.cluster.requeueing import PlannedFor, RequeueRecord, write_record
from shardrun.launcher.cluster.sizing import ResourceRequest, choose_request, possible_requests
from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.planning.dry_run import why_no_data, workload_without_data
from shardrun.launcher.runs.claiming import Claim
from shardrun.launcher.runs.generated_files import write_run_files
from shardrun.launcher.runs.idle_keys import check_pins
from shardrun.launcher.runs.plan_files import check_folder
from shardrun.launcher.runs.preflight import (
    OUTPUT_REMEDY,
    CheckedJob,
    check_disk,
    check_extras,
    check_output,
    check_quota,
    fetch_model,
    preflight,
)
from shardrun.launcher.runs.starting_point import checkpoint_to_resume, start_from
from shardrun.launcher.runs.submitted import slurm_log
from shardrun.slurm.commands import SlurmError
from shardrun.slurm.jobs import check_script
from shardrun.slurm.partitions import read_partition
from shardrun.slurm.script import BatchScript, log_pattern, refuse_secrets, render
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import has_weights
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.distributed.cuda_support import build_problem, card_problem
from shardrun.trainer.resolving.starting_model import starting_files
from shardrun.trainer.run.disk import writing_to
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import Notify, print_note
from shardrun.trainer.run.progress import activity
from shardrun.trainer.util.errors import UserError

if TYPE_CHECKING:
    from shardrun.trainer.model.spec import ModelSpec
    from shardrun.trainer.planning.workload import Workload

_ASKED = ("partition", "account", "qos", "constraint", "nodes", "gres", "cpus-per-task", "mem", "time")


@dataclass(frozen=True)
class Submission:
    """A job that was queued, or whose script Slurm accepted in a dry run."""

    run: Path
    script: Path
    job_id: str | None
    """None if it was not queued."""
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


def usable_kinds(job: Job, kinds: list[list[ResourceRequest]], dry_run: bool) -> list[list[ResourceRequest]]:
    """Keep the kinds of node whose GPUs the installed torch supports. With a container, keep all.

    If none is left this raises `UserError` or, in a dry run, warns and keeps all.
    """
    if job.slurm.container:
        return kinds
    devices = [requests[0].hardware.devices[0] for requests in kinds]
    problems = [
        (build_problem() or card_problem(device.name, device.capability)) if device.kind == "cuda" else None
        for device in devices
    ]
    if usable := [requests for requests, problem in zip(kinds, problems, strict=True) if not problem]:
        return usable
    message = f"The GPUs of partition {kinds[0][0].group.partition.name} cannot be used. {problems[0]}"
    if not dry_run:
        raise UserError(message)
    print(f"warning: {message}", file=sys.stderr)
    return kinds


def _sized_plan(
    workload: Workload, spec: ModelSpec, kinds: list[list[ResourceRequest]], limit: int | None
) -> tuple[ResourceRequest, Plan]:
    from shardrun.launcher.planning import planner

    request, plan = choose_request(planner.with_own_deepspeed(workload), kinds, limit)
    if not plan.fits:
        planner.require_fit(planner.plan_workload(workload, spec, request.hardware))
    return request, plan


def _accepted_text(script: BatchScript) -> str:
    """Render the script, and check that it holds no secret and that Slurm would accept it."""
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
    queue: bool = True,
    notify: Notify = print_note,
) -> Submission:
    """Check and plan a job for its partition, download what it needs, write its run folder and queue it.

    `hardware` names the partition's GPU where Slurm does not, and `start` is a checkpoint to resume from. A dry run
    queues nothing, downloads no weights, and needs no data or tokenizer. With `queue` false, the job is only prepared,
    and the caller queues it later with `queue_run`.
    """
    job, run = with_plain_options(job), RunFolder.of(job)
    if dry_run and (restart or start):
        raise UserError("--dry-run leaves checkpoints alone, so it cannot go with --restart or --from.")
    check_output(job, restart)
    log_pattern(job.output)
    refuse_secrets("\n".join(job.slurm.setup), os.environ)
    partition = read_partition(job.slurm.partition)
    if partition.state in ("INACTIVE", "DRAIN"):
        raise UserError(f"Partition {partition.name} takes no jobs now. Set slurm.partition to another.")
    limit, kinds = time_limit(job, partition), possible_requests(job, partition, hardware)
    kinds = usable_kinds(job, kinds, dry_run)
    with writing_to(run.path, OUTPUT_REMEDY), Claim(run) as claim:
        checked: CheckedJob | None = None
        files = starting_files(job, None if restart else run)
        if (unread := why_no_data(job, files)) and dry_run:
            check_folder(run, job)
            workload, spec = workload_without_data(job, unread)
        else:
            with activity("Checking the job"):
                checked = preflight(job, checkpoint_to_resume(run, restart, start), notify=notify)
            job, spec, workload = checked.job, checked.resolved.spec, checked.workload

        from shardrun.launcher.planning.display import brief_plan

        request, plan = _sized_plan(workload if restart else workload.with_fallback(), spec, kinds, limit)
        script = script_for(job, plan, request, limit, fetched=not dry_run or has_weights(files.folder))
        check_pins(job, plan)
        text = _accepted_text(script)
        notify(brief_plan(plan))
        if not job.slurm.container:
            check_extras(job, plan.backend)
        if checked:
            check_quota(checked, plan)
        if checked and not dry_run:
            check_disk(job, plan)
            fetch_model(checked, plan)
        elif not checked:
            print(f"note: {plan.reasons['longest_example']}", file=sys.stderr)
        claim.take(clear=restart)
        write_run_files(run, job, plan)
        if start:
            start_from(run, start)
        run.write_text(run.sbatch_file.name, text)
        write_record(run, RequeueRecord(planned_for=PlannedFor.of(request.hardware)))
        slurm_log(run).parent.mkdir(exist_ok=True)
        if dry_run:
            return Submission(run.path, run.sbatch_file, None, plan)
        run.update_status(
            step=run.read_status().get("step", 0),
            total_steps=plan.total_steps,
            asked_revision=checked and checked.asked_revision,
        )
        return Submission(run.path, run.sbatch_file, queue_run(run) if queue else None, plan)
