"""Loading a job's model in the test's own process."""

from functools import partial

from shardrun.trainer.config.plan import Layout
from shardrun.trainer.data.examples import Group
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.engine.building import Builder
from shardrun.trainer.engine.live_plan import LivePlan
from shardrun.trainer.resolving.job import resolve_model, workload_of


def loaded(job, longest=200, label_names=()):
    """The objective, which holds the forward pass and the backend, and the plan as it will run."""
    spec, ranks = resolve_model(job, label_names), Ranks()
    live = LivePlan(
        job, lambda: workload_of(job, spec, None, None), Layout(backend="single"), ranks, print, trains=False
    )
    return Builder(live, ranks, longest, trains=True).objective(job, spec), live.plan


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
