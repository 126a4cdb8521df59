"""Checks that `eval` scores a run with the tokenizer, data and objective that it was trained with."""

from shardrun.launcher.results import models
from shardrun.trainer.checkpoint.run_identity import RunIdentity
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.examples import PreparedData
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.objectives import objective_class
from shardrun.trainer.resolving.identity import objective_inputs, tokenizer_checksums
from shardrun.trainer.resolving.second_model import find_second_model
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import print_note


class AsTrained:
    """A run's own job and identity, to compare with what an evaluation is about to use."""

    def __init__(self, run: RunFolder) -> None:
        self.run, self.job, self.stored = run, models.job_of(run), RunIdentity.of_run(run)

    def with_own_splits(self, job: Job, data: PreparedData) -> Job:
        """Return a job that holds out the same rows as the run did, even if a later correction would pick others."""
        corrections = self.stored.corrections_for(job.task, data)
        fields = [each.ignored_field for each in corrections if each.ignored_field in data.split_columns]
        return job.updated({"data.ignore": [*job.data.ignore, *fields]}) if fields else job

    def check_rows(self, job: Job, spec: ModelSpec, data: PreparedData | None) -> None:
        """Check that the tokenizer is unchanged. If the run's held-out rows will be scored, check `data` too."""
        run, own, stored = self.run, self.job, self.stored
        if job.model != own.model:  # An override changes the model or tokenizer on purpose.
            return
        RunIdentity(tokenizer=tokenizer_checksums(spec)).check(stored, run.path, models.TO_USE)
        if data is None or job.data != own.data:
            return
        if not stored.corrections_for(job.task, data):
            purpose = "to score the rows that the run held out, or pass --data FILE"
            RunIdentity(data_fingerprint=data.fingerprint).check(stored, run.path, purpose)
        elif stored.data_fingerprint and not stored.sources_checksum:
            print_note(
                f"note: {run.path} was trained on other examples than its rows give now. Either the data has changed, "
                "or shardrun has since corrected how such rows are read."
            )

    def check_objective(self, job: Job) -> None:
        """Check that the objective's code and its reference or teacher model are the same as in training."""
        run, own, stored = self.run, self.job, self.stored
        if (
            job.objective.name == own.objective.name
            and job.objective.second_model == own.objective.second_model
        ):
            now = RunIdentity(objective_inputs=objective_inputs(job, find_second_model(job, stored)))
            now.check(stored, run.path, "to score this run, or set `objective` to another loss")
        if objective_class(job).needs_reference(job) and not job.objective.second_model:
            models.check_start(run, own)
