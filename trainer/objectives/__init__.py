"""The losses. Each module exports its `base.Objective` as `OBJECTIVE`, and has a row in `config.traits.OBJECTIVES`.

An objective is a function of the log-probabilities that a `Forward` gives, so it knows nothing of packing,
sharding or micro-batches. `cross_entropy` is supervised fine-tuning. `dpo`, `orpo`, `simpo` and `bradley_terry`
are formulas on top of `pairwise`; `kto`, `distill` and `user_function` stand alone. `reference` caches the
reference model's log-probabilities.
"""

from importlib import import_module

from shardrun.trainer.config.job import Job
from shardrun.trainer.objectives.base import Objective


def objective_class(job: Job) -> type[Objective]:
    return import_module(f"{__name__}.{job.objective.traits.module}").OBJECTIVE
