"""What `shardrun plan` does beyond planning: it gets by without data, and it writes the files of a run."""

from __future__ import annotations

import shlex
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from shardrun.launcher.hardware.profile import Hardware
from shardrun.trainer.config.errors import UserError, install_command
from shardrun.trainer.config.identity import changed_keys
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import JobSource, Overrides, load_job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.config.run_folder import RunFolder
from shardrun.trainer.data.examples import DataFacts
from shardrun.trainer.model.files import ModelFiles, find_model
from shardrun.trainer.tasks import load_task

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Task

NO_DATA = "/replace/with/your/data"
_TOKENIZER_FILES = ("tokenizer*.json", "vocab.*", "*.model", "*.tiktoken")


def load_job_for_plan(file: JobSource, overrides: Overrides, model: str | None, data: str | None) -> Job:
    try:
        return load_job(file, overrides, model=model, data=data)
    except UserError as error:
        if "data.train is missing" not in str(error):
            raise
    return load_job(file, overrides, model=model, data=NO_DATA)


def why_no_data(job: Job, files: ModelFiles) -> str | None:
    if job.data.train[0].path == NO_DATA:
        return "No data is given"
    if not any(any(files.tokenizer_folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        return "The model has no tokenizer to read the data with"
    return None


def _read_facts(task: Task) -> DataFacts:
    from shardrun.trainer.data.facts import data_facts
    from shardrun.trainer.data.prepare import prepare_data

    data = prepare_data(task.job, task.encoding())
    task.configure(data.label_names)
    return data_facts(task.job, data)


def noting_assumed_length(plan: Plan, unread: str | None) -> Plan:
    if unread is None:
        return plan
    note = f"{unread}, so every example is taken to have {plan.longest_example:,} tokens."
    return plan.model_copy(update={"reasons": plan.reasons | {"longest_example": note}})


def plan_only(job: Job, hardware: Hardware, read_data: bool = True) -> Plan:
    files = find_model(job.model)
    unread = why_no_data(job, files) if read_data else "The data was not read"

    from shardrun.launcher.planning import plan_job

    task = load_task(job)
    return noting_assumed_length(plan_job(task, hardware, None if unread else _read_facts(task)), unread)


def check_folder(run: RunFolder, job: Job) -> None:
    """Before the files of a run are written without the checks of `train`."""
    from shardrun.launcher.watching import current_status

    run.check_is_ours()
    if (state := current_status(run)["state"]) in ("running", "queued"):
        raise UserError(f"The run in {run.path} is {state}. Stop it, or choose another folder.")
    changed = changed_keys(run.read_job(), job) if run.metrics_file.exists() else []
    if changed := [key for key in changed if job.model.revision or not key.startswith("model.revision")]:
        raise UserError(f"{run.path} holds another job: {'; '.join(changed)}. Choose another folder.")


def write_plan_files(job: Job, plan: Plan, folder: Path, main_address: str | None = None) -> str:
    """The run will live in `folder`. Returns how to start it."""
    from shardrun.launcher.run_files import launch_command, write_run_files

    run = RunFolder(folder.expanduser().absolute())
    default_name = job.name == Path(job.output).name
    job = job.updated({"output": str(run.path), "name": run.path.name if default_name else job.name})
    check_folder(run, job)
    address = (main_address or socket.gethostname()) if plan.nodes > 1 else None
    try:
        write_run_files(run, job, plan, main_address=address)
    except OSError as error:
        raise UserError(f"Cannot write to {run.path}: {error.strerror}. Give --out another folder.") from None
    lines = ["", f"Wrote the files of a run to {run.path}."]
    if job.data.train[0].path == NO_DATA:
        lines.append(f"Set data.train in {run.job_file} first.")
    if plan.backend.startswith("zero") and find_spec("deepspeed") is None:
        lines.append(
            f"The plan uses DeepSpeed, which is not installed here. Run: {install_command('deepspeed')}"
        )
    if address is None:
        return "\n".join([*lines, "Start it with:", f"  {shlex.join(launch_command(run, plan))}"])
    lines.append(f"The nodes must share that folder. Node 0 is {address}; --main-address names another.")
    for node in range(plan.nodes):
        command = launch_command(run, plan, machine_rank=node, main_address=address)
        lines += [f"On node {node}:", f"  {shlex.join(command)}"]
    return "\n".join(lines)
