"""The job, the plan and the run folder. Nothing here imports torch."""
