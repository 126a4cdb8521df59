"""What the losses over pairs of replies share. A row of ranked replies has the mean loss of all its pairs."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.batching.lazy_groups import with_extras
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.examples import Extras, Group
from shardrun.trainer.model.forward.base import LabelValues
from shardrun.trainer.objectives.base import Loss, Objective

# A policy that equals its reference has margins of about 1e-5 from rounding alone, whose signs mean nothing.
_TIE = 1e-4


def accuracy(margins: Tensor) -> Tensor:
    """1 for a positive margin and 0 for a negative one. A tie counts as one half."""
    return torch.where(margins.abs() <= _TIE, 0.5, (margins > 0).float())


def pairs_in(group: Group) -> list[tuple[int, int]]:
    """The positions of the better and the worse reply in each pair of the group that is not a tie."""
    levels = group.columns.get("levels", range(len(group.examples)))
    return [(a, b) for a, b in combinations(range(len(group.examples)), 2) if levels[a] != levels[b]]


class Side(NamedTuple):
    """One side of each pair of a micro-batch. Each field is (pairs,)."""

    score: Tensor
    """A reward model's score for the reply or, from a language model, the reply's `log_prob`."""
    length: Tensor
    """The number of the reply's tokens."""
    log_ratio: Tensor
    """`log_prob` less the reference model's."""
    cross_entropy: Tensor
    """The example's summed cross-entropy, scaled so that its mean over the step's chosen sides is per label. The scale
    needs the whole step, so a loss that reads this must make `compares_groups` true.
    """
    margin: Tensor
    """The row's `margin`, or 0."""

    @property
    def log_prob(self) -> Tensor:
        """The log-probability that a language model gives the reply: the sum over its tokens."""
        return self.score


def _reply_sums(found: LabelValues, prompt_labels: list[int]) -> Tensor:
    """Each example's sum, (examples,), without its first `prompt_labels`, which are those of its prompt."""
    if not any(prompt_labels):
        return found.per_example()
    owners, place = found.owners, torch.arange(len(found.owners), device=found.owners.device)
    first = place.new_zeros(found.examples).scatter_reduce(0, owners, place, "amin", include_self=False)
    return found.per_example(found.values * (place >= (first + first.new_tensor(prompt_labels))[owners]))


class PairwiseObjective(Objective):
    """The mean over the step's rows of a loss of each pair. A subclass gives that loss, and a reply's reward."""

    metric_names: tuple[str, ...] = (
        "reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward", "chosen_log_prob",
        "rejected_log_prob",
    )  # fmt: skip
    dummy_examples = 2

    @classmethod
    def compares_groups(cls, job: Job) -> bool:
        return job.objective.traits.trains_prompt or bool(job.objective.sft_weight)

    @abstractmethod
    def reward(self, side: Side) -> Tensor:
        """The reward that the loss gives each reply, for the metrics: (pairs,)."""

    @abstractmethod
    def pair_loss(self, chosen: Side, rejected: Side) -> Tensor:
        """Each pair's loss: (pairs,)."""

    def divisor(self, group: Group) -> float:
        return 1

    def _chosen_labels(self, group: Group) -> float:
        counts = [self.forward.label_count(group.examples[better]) for better, _ in pairs_in(group)]
        return sum(counts) / max(len(counts), 1)

    def prepare(self, groups: Sequence[Group], budget: int) -> Sequence[Group]:
        mean_labels = 1.0
        if self.compares_groups(self.job):
            mean_labels = self.sum_over(groups, self._chosen_labels)[0] / len(groups) or 1.0
        return with_extras(groups, lambda group: Extras(self.reference_of(group), mean_labels))

    def loss(self, model: Any, inputs: Inputs, groups: Sequence[Group]) -> Loss:
        found = self.forward.outputs(model, inputs)
        # 1. Gather what is known of each example, and list the micro-batch's pairs.
        prompt_labels: list[int] = []
        facts: list[list[float]] = []
        pairs: list[list[int]] = []
        shares: list[float] = []
        for number, group in enumerate(groups):
            own, size = pairs_in(group), len(group.examples)
            pairs += [[number, len(facts) + better, len(facts) + worse] for better, worse in own]
            shares += [1 / len(own) for _ in own]
            prompt_labels += group.columns.get("prompt_labels", [0] * size)
            for example, reference in zip(
                group.examples, group.extras.reference or [0.0] * size, strict=True
            ):
                length = self.forward.label_count(example) - prompt_labels[len(facts)]
                facts.append([length, reference, group.extras.mean_labels, group.columns.get("margin", 0.0)])
        lengths, references, mean_labels, margins = found.values.new_tensor(facts).T
        owners, better, worse = found.owners.new_tensor(pairs).reshape(-1, 3).T

        # 2. Pick each pair's sides from the examples.
        sums = _reply_sums(found, prompt_labels)
        every = Side(sums, lengths, sums - references, -found.per_example() / mean_labels, margins)
        chosen, rejected = (Side(*(values[index] for values in every)) for index in (better, worse))

        # 3. Average the loss and each metric over each group's pairs: (groups,).
        def mean(values: Tensor) -> Tensor:
            return sums.new_zeros(len(groups)).index_add(0, owners, values * sums.new_tensor(shares))

        rewards = self.reward(chosen), self.reward(rejected)
        margin = rewards[0] - rewards[1]
        metrics = accuracy(margin), margin, *rewards, chosen.score, rejected.score
        named = {name: mean(values) for name, values in zip(self.metric_names, metrics, strict=False)}
        return Loss.of(mean(self.pair_loss(chosen, rejected)), found.logits, **named)
