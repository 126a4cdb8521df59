"""Writing a run's files without starting it, for `shardrun plan --out` and `shardrun submit --dry-run`."""

import shlex
import socket
from importlib.util import find_spec
from pathlib import Path

from shardrun.launcher.planning.dry_run import NO_DATA
from shardrun.launcher.runs.generated_files import launch_command, write_run_files
from shardrun.launcher.runs.preflight import check_output
from shardrun.launcher.runs.status import current_status
from shardrun.trainer.config.identity import changed_keys
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError, install_command


def check_folder(run: RunFolder, job: Job) -> None:
    """Refuse a folder that is not shardrun's, is in use or holds another job. `train` has fuller checks of its own."""
    check_output(job, restart=False)
    if (state := current_status(run)["state"]) in ("running", "queued"):
        raise UserError(f"The run in {run.path} is {state}. Stop it, or choose another folder.")
    changed = changed_keys(run.read_job(), job) if run.metrics_file.exists() else []
    if changed := [key for key in changed if job.model.revision or not key.startswith("model.revision")]:
        raise UserError(f"{run.path} holds another job: {'; '.join(changed)}. Choose another folder.")


def write_plan_files(job: Job, plan: Plan, folder: Path, main_address: str | None = None) -> str:
    """Write the files of a run that will live in `folder`, and return the instructions for starting it."""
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
    if plan.traits.deepspeed and find_spec("deepspeed") is None:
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
