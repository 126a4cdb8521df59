"""The interface between the training loop and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.examples import Group
from shardrun.trainer.objectives.passes import Model, batcher_for
from shardrun.trainer.objectives.reference import ReferenceTable


class Loss(NamedTuple):
    """One micro-batch's loss, summed and not yet divided."""

    total: Tensor
    """The scalar to take the gradient of."""
    per_group: Tensor
    """(groups,), detached. It adds up to `total`."""
    metrics: Mapping[str, Tensor] = {}
    """Each of the objective's `metric_names` as (groups,), detached. They are summed and divided as the loss is."""
    logits: Tensor | None = None
    """The `Forward`'s logits, which must be passed on for the tasks that predict from them."""

    @classmethod
    def of(cls, per_group: Tensor, logits: Tensor | None = None, **metrics: Tensor) -> "Loss":
        """Builds a `Loss` from each group's differentiable loss, (groups,), and metrics of the same shape."""
        detached = {name: values.detach() for name, values in metrics.items()}
        return cls(per_group.sum(), per_group.detach(), detached, logits)


def sum_by_group(per_example: Tensor, groups: Sequence[Group]) -> Tensor:
    """Adds up each group's examples: from (examples,) to (groups,)."""
    if len(per_example) == len(groups):
        return per_example
    return torch.stack([part.sum() for part in per_example.split([len(group.examples) for group in groups])])


class Objective(ABC):
    """What a step minimizes: the sum of its groups' losses, divided by the sum of their divisors.

    Both sums run over all ranks. A group's loss may depend only on that group, so that the result does not
    depend on the plan. Whatever needs the whole step is worked out in `prepare`.
    """

    metric_names: tuple[str, ...] = ()
    """The metrics that `loss` gives, which appear in the step and eval events."""
    is_cross_entropy: ClassVar[bool] = False
    """Whether the exponential of the loss is a perplexity."""
    pairs_up_groups: ClassVar[bool] = False
    """Whether `reference_groups` depends on which groups share a step, so that each step needs its own."""
    dummy_examples: ClassVar[int] = 1
    """The number of examples in the smallest group that `loss` accepts."""

    def __init__(
        self, job: Job, policy: Model, reference: ReferenceTable | None = None, teacher: Model | None = None,
        sample: Group | None = None,
    ) -> None:  # fmt: skip
        """`reference` must already hold every group that `prepare` will get. `sample` is any group of the data."""
        self.job, self.options = job, job.objective.options
        self.policy, self.reference, self.teacher = policy, reference, teacher
        self.forward, self.backend = policy.forward, policy.backend
        self.batcher = batcher_for(policy, self.dummy_examples)
        if sample:
            self.metric_names = self.metrics_for(job, sample)

    @classmethod
    def metrics_for(cls, job: Job, sample: Group) -> tuple[str, ...]:
        """The `metric_names` under this job, given one of its groups."""
        return cls.metric_names

    @classmethod
    def needs_reference(cls, job: Job) -> bool:
        return job.objective.traits.uses_reference

    @classmethod
    def reference_groups(cls, groups: Sequence[Group]) -> Sequence[Group]:
        """The groups that `prepare` will pass to `reference_of`, when it is given these."""
        return groups

    @classmethod
    def compares_groups(cls, job: Job) -> bool:
        """Whether the loss uses a statistic of the whole step. An evaluation then runs in rounds of a step's size."""
        return False

    def reference_of(self, group: Group) -> list[float]:
        """The reference model's summed log-probability of each example, or nothing if there is no reference."""
        return [] if self.reference is None else self.reference.of(group)

    def sum_over(self, groups: Sequence[Group], *measures: Callable[[Group], float]) -> list[float]:
        """Each measure's sum over the groups. The ranks share out the work, so it is a collective."""
        ranks = self.backend.ranks
        some = groups[ranks.rank :: ranks.world_size]
        return ranks.reduce_on_device([sum(map(measure, some)) for measure in measures])

    def summarize(self, means: Mapping[str, float]) -> dict[str, float]:
        """Returns what to report for a step or a split, given the means of its loss and metrics."""
        return dict(means)

    def label_count(self, group: Group) -> int:
        return sum(map(self.forward.label_count, group.examples))

    def for_evaluation(self) -> "Objective":
        """The objective whose loss an evaluation reports."""
        return self

    def prepare(self, groups: Sequence[Group], budget: int) -> Sequence[Group]:
        """Returns the groups to take the loss of, with anything that the loss needs in their `extras`.

        Every rank calls it once a step, with all of the step's groups, and must return the same. They are read as
        they are used, so `with_extras` and `sum_over` keep its work from growing with the step. It takes no
        gradients, but may run `backend.infer` on `batcher.micro_batches(groups, budget)` and use collectives.
        In an evaluation it gets a part of the split at a time. Dummy groups and the memory trial at the start
        skip it, so `loss` must accept the default `extras`.
        """
        return groups

    @abstractmethod
    def divisor(self, group: Group) -> float:
        """The group's share of the loss's denominator: its label count for a mean over tokens, or 1 over groups."""

    @abstractmethod
    def loss(self, model: Any, inputs: Inputs, groups: Sequence[Group]) -> Loss:
        """Runs `forward` once on a micro-batch, and returns its summed loss.

        `inputs` holds the examples of `groups`, in order. It is called inside `backend.accumulate` or
        `backend.infer`. Ranks may call it unequally often, so it must add no collective of its own.
        """
