"""Building the contents of `job.sbatch` from a job, its plan and its resource request."""

import math
import os
import sys
from pathlib import Path

from shardrun.launcher.cluster.sizing import ResourceRequest
from shardrun.launcher.cluster.warning import TIMES_VARIABLE, warning_seconds
from shardrun.launcher.runs.submitted import slurm_log
from shardrun.slurm.partitions import Partition
from shardrun.slurm.quantities import format_time, parse_time
from shardrun.slurm.script import BatchScript, log_pattern
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.run.cache import cache_root
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError

_OWN_KEYS = {
    **{name: f"slurm.{name}" for name in ("partition", "account", "qos", "constraint", "time", "gpus")},
    "signal": "slurm.warning",
}
_UNUSABLE = ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus-per-task", "array", "wrap")
# Slurm refuses these pairs, so the user's option on the left replaces the generated one on the right.
_REPLACES = {
    "mem-per-cpu": "mem",
    "mem-per-gpu": "mem",
    "cpus-per-gpu": "cpus-per-task",
    "gpus-per-node": "gres",
    "no-requeue": "requeue",
}


def with_plain_options(job: Job) -> Job:
    """Normalize the names in `slurm.sbatch`, so that `--mail_type` becomes `mail-type`.

    Raises `UserError` for an option that has a job key of its own, or that the script cannot work with.
    """
    options = {name.lstrip("-").replace("_", "-"): value for name, value in job.slurm.sbatch.items()}
    for name in options:
        if name in _OWN_KEYS:
            raise UserError(f"slurm.sbatch.{name} has a key of its own. Set {_OWN_KEYS[name]} instead.")
        if name in _UNUSABLE:
            raise UserError(
                f"slurm.sbatch.{name} cannot be set: a job is one run, one task per node. Remove it."
            )
    return job.updated({"slurm.sbatch": options})


def time_limit(job: Job, partition: Partition) -> int | None:
    """Return the time limit of one allocation in seconds, rounded up to Slurm's whole minutes. None is no limit."""
    if job.slurm.time is None:
        return partition.max_seconds
    try:
        asked = parse_time(job.slurm.time)
    except ValueError:
        raise UserError(
            f"slurm.time: {job.slurm.time!r} is not a time. Write it like 4:00:00 or 4h."
        ) from None
    if partition.max_seconds and (asked is None or asked > partition.max_seconds):
        raise UserError(
            f"slurm.time={job.slurm.time} is above the {format_time(partition.max_seconds)} of partition "
            f"{partition.name}, so the job would never start. Remove slurm.time: a longer run requeues itself."
        )
    return asked and math.ceil(asked / 60) * 60


def _options(job: Job, request: ResourceRequest, limit: int | None, warning: int) -> dict[str, str | bool]:
    group, slurm, host = request.group, job.slurm, request.hardware.host
    constraint = slurm.constraint or group.feature
    if slurm.constraint and group.feature:
        constraint = f"{group.feature}&" + (
            f"({slurm.constraint})" if "|" in slurm.constraint else slurm.constraint
        )
    gres = ":".join(filter(None, ("gpu", group.gpu_type, str(request.gpus_per_node))))
    options: dict[str, str | bool | None] = {
        "job-name": job.name,
        "partition": group.partition.name,
        "account": slurm.account,
        "qos": slurm.qos,
        "constraint": constraint,
        "nodes": str(request.nodes),
        "ntasks-per-node": "1",
        "gres": gres if request.gpus_per_node else None,
        "cpus-per-task": str(host.cores),
        "mem": f"{host.memory // 2**20}M",
        "time": format_time(limit) if limit else "UNLIMITED",
        "signal": f"B:USR1@{warning}",
        "requeue": True,
        "chdir": str(Path.cwd()),
        "output": log_pattern(str(slurm_log(RunFolder.of(job)))),
        "open-mode": "append",
    }
    options |= {_REPLACES[name]: None for name, value in slurm.sbatch.items() if name in _REPLACES and value}
    return {name: value for name, value in (options | slurm.sbatch).items() if value is not None}


def _mounts(job: Job, caches: list[str]) -> list[str]:
    """List the folders that a container must mount for the job's files, leaving out those inside another."""
    sources = [source.path for split in (job.data.train, job.data.eval, job.data.test) for source in split]
    named = [job.model.name, job.model.chat_template, job.execution.deepspeed_config, *sources, *caches]
    paths = [Path(text) for text in named if text and Path(text).is_absolute()]
    folders = {next(part for part in (path, *path.parents) if part.is_dir()) for path in paths}
    folders = (folders | {Path(job.output), Path.cwd()}) - {Path("/")}
    return sorted(str(folder) for folder in folders if not folders.intersection(folder.parents))


def script_for(
    job: Job, plan: Plan, request: ResourceRequest, limit: int | None, fetched: bool
) -> BatchScript:
    """Build the job's batch script. The nodes run offline if all is `fetched` and the job pushes nothing."""
    from huggingface_hub import constants

    caches = {"SHARDRUN_CACHE": str(cache_root().absolute()), "HF_HOME": str(constants.HF_HOME)}
    caches |= {name: os.environ[name] for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE") if name in os.environ}
    device, warning = request.hardware.devices[0], warning_seconds(job, plan, limit)
    return BatchScript(
        run=job.output,
        options=_options(job, request, limit, warning),
        python=sys.executable,
        workdir=str(Path.cwd()),
        setup=job.slurm.setup,
        environment=caches | ({"HF_HUB_OFFLINE": "1"} if fetched and not job.export.hub else {}),
        container=job.slurm.container,
        mounts=_mounts(job, list(caches.values())),
        own_clock=(TIMES_VARIABLE, warning) if limit and job.slurm.warning == "auto" else None,
        gpu_flag=None if device.kind == "cpu" else "--rocm" if device.rocm else "--nv",
    )
