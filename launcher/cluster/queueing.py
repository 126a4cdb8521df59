"""Putting a run's stored batch script into Slurm's queue. It imports no torch."""

from shardrun.slurm.jobs import submit_script
from shardrun.slurm.script import option_names
from shardrun.trainer.run.folder import RunFolder


def queue_run(run: RunFolder, *arguments: str) -> str:
    """Queue `job.sbatch` with these arguments for the ranks, and return the job's id.

    The caller must hold the run's `Claim`. The job waits for that lock, so it cannot write its status first.
    """
    options = option_names(run.sbatch_file.read_text(encoding="utf-8"))
    job_id = submit_script(run.sbatch_file, options, *arguments)
    run.update_status(state="queued", stage=None, error=None, slurm_job_id=job_id)
    return job_id
