"""The names of files that both a run folder and the code that finds a model need to know."""

TRAINING_CONFIG = "training_config.json"
"""The file with the job that made an export. Every export has it."""
STARTING_MODEL = "starting_model"
"""The folder in which a run keeps its copy of the adapter that it starts from."""
