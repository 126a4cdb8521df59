"""Applying the user's own DeepSpeed file to the job before planning."""

from pathlib import Path

from shardrun.trainer.config.deepspeed_file import check_agreement, decided_by, pinned
from shardrun.trainer.config.job import Job
from shardrun.trainer.util.yaml_text import read_mapping


def pins_from_deepspeed_config(job: Job) -> Job:
    """Return the job with the backend, offload and precision that `execution.deepspeed_config` asks for.

    Raises `UserError` if the file contradicts the job.
    """
    file = job.execution.deepspeed_config
    if file is None:
        return job
    config = read_mapping(Path(file))
    check_agreement(config, job, file)
    return pinned(job, decided_by(config, file), file)
