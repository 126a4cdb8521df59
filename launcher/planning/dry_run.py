"""`shardrun plan`: planning a job that may have no data yet."""

from shardrun.launcher.hardware.profile import Hardware
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import JobSource, Overrides, load_job
from shardrun.trainer.config.model_files import ModelFiles, tokenizer_files
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.planning.lengths import assumed_sequences
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.tasks import model_spec, prepare_job, settle
from shardrun.trainer.tasks.starting_model import starting_files
from shardrun.trainer.util.errors import UserError

NO_DATA = "/replace/with/your/data"
"""The placeholder for `data.train` in a job that is planned without data."""


def load_job_for_plan(file: JobSource, overrides: Overrides, model: str | None, data: str | None) -> Job:
    """Load a job as `load_job` does, but with `NO_DATA` standing in for a missing `data.train`."""
    try:
        return load_job(file, overrides, model=model, data=data)
    except UserError as error:
        if "data.train is missing" not in str(error):
            raise
    return load_job(file, overrides, model=model, data=NO_DATA)


def why_no_data(job: Job, files: ModelFiles) -> str | None:
    """Return the reason why the job's data cannot be tokenized, or None if it can."""
    if job.data.train[0].path == NO_DATA:
        return "No data is given"
    if not tokenizer_files(files.tokenizer_folder):
        return "The model has no tokenizer to read the data with"
    return None


def noting_assumed_length(job: Job, plan: Plan, unread: str | None) -> Plan:
    """Add to the plan's reasons that the example length is assumed. `unread` says why; None adds nothing."""
    if unread is None:
        return plan
    count = assumed_sequences(job)
    rows = (
        "every example is taken to have" if count == 1 else f"every row is taken to be {count} sequences of"
    )
    note = f"{unread}, so {rows} {plan.longest_example // count:,} tokens."
    return plan.model_copy(update={"reasons": plan.reasons | {"longest_example": note}})


def plan_only(job: Job, hardware: Hardware, read_data: bool = True) -> Plan:
    """Plan a job without starting it or loading weights. Its data is tokenized if possible, with `read_data`."""
    files = starting_files(job, RunFolder.of(job))
    unread = why_no_data(job, files) if read_data else "The data was not read"

    from shardrun.launcher.planning.planner import plan_workload, workload_of
    from shardrun.trainer.batching.facts import data_facts

    spec, facts = model_spec(job), None
    if not unread:
        job, spec = settle(job, spec)
        spec, data = prepare_job(job, spec)
        facts = data_facts(job, data)
    return noting_assumed_length(job, plan_workload(workload_of(job, spec, facts), spec, hardware), unread)
