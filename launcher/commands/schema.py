"""The `schema` command."""

from shardrun.launcher.commands.arguments import print_json


def schema_command() -> None:
    """Print the job's JSON Schema, for editors.

    \b
    shardrun schema > job.schema.json
    """
    from shardrun.trainer.config.job_schema import job_schema

    print_json(job_schema())
