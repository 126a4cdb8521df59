"""`train.class_weights` as one number for each class."""

import numpy as np

from shardrun.trainer.config.job import Job
from shardrun.trainer.data.examples import PreparedData
from shardrun.trainer.data.readers.rows import listing
from shardrun.trainer.util.errors import UserError


def _balanced(job: Job, data: PreparedData) -> np.ndarray:
    counts = data.train.class_counts(len(data.label_names))
    if job.data.problem == "multi-label":  # A class's rows together weigh as much as the rows without it.
        return np.maximum(len(data.train) - counts, 1) / np.maximum(counts, 1)
    return counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))


def class_weights(job: Job, data: PreparedData) -> np.ndarray | None:
    """Returns the weights by class id, or None if the job has none. Raises `UserError` for wrong labels."""
    given, names = job.train.class_weights, data.label_names
    if not given:
        return None
    if isinstance(given, str):
        return _balanced(job, data)
    if isinstance(given, list):
        if len(given) != len(names):
            raise UserError(
                f"train.class_weights has {len(given)} weights for the {len(names)} labels {listing(names)}. "
                "Give one for each, or give them by name."
            )
        return np.array(given)
    if unknown := [name for name in given if name not in names]:
        raise UserError(
            f"train.class_weights names {listing(unknown)}, but the labels are {listing(names)}. Correct it."
        )
    return np.array([given.get(name, 1.0) for name in names])
