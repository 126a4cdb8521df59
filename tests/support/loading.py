"""Loading a job's model in the test's own process."""

from functools import partial

from shardrun.trainer.config.plan import Layout
from shardrun.trainer.data.examples import Group
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.engine.loading import load_objective
from shardrun.trainer.engine.planning import RankPlanner
from shardrun.trainer.tasks import model_spec, with_labels


def loaded(job, longest=200, label_names=()):
    """The objective, which holds the forward pass and the backend, and the plan as it will run."""
    spec, ranks = with_labels(job, model_spec(job), label_names), Ranks()
    return load_objective(
        job, spec, RankPlanner(job, spec, Layout(backend="single"), ranks).plan(), ranks, longest
    )


def mean_gradient(objective, examples):
    """Backpropagates the mean loss in one micro-batch. Returns each example's loss, and the tokens computed."""
    batch = objective.batcher.collate([Group((example,)) for example in examples])
    function, weight = (
        partial(objective.loss, groups=batch.groups),
        1 / sum(map(objective.divisor, batch.groups)),
    )
    return objective.backend.accumulate(
        function, batch.inputs, weight, last=True
    ).per_group.cpu(), batch.computed_tokens
