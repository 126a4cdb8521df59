"""Kahneman-Tversky optimization (Ethayarajh et al. 2024, arXiv:2402.01306), on unpaired replies, each good or bad.

With r a reply's summed log-ratio to the reference model:

    desirable     desirable_weight   * sigmoid(beta (z - r))
    undesirable   undesirable_weight * sigmoid(beta (r - z))

The baseline z estimates the KL divergence from the reference. It is the mean log-ratio, clamped at 0 and without
gradient, of the step's mismatched pairs: each row's prompt with the reply of the row before it. The pairs are
made over the whole step, so z does not depend on the ranks or the micro-batches.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.examples import Example, Extras, Group
from shardrun.trainer.objectives.base import Loss, Objective
from shardrun.trainer.objectives.pairwise import PairwiseObjective, accuracy
from shardrun.trainer.objectives.passes import summed_log_probs
from shardrun.trainer.objectives.reference import example_key


def _mismatched(groups: Sequence[Group]) -> list[Group]:
    """Each group's prompt with the previous group's reply, which is cut to the length limit."""
    found = []
    for at, group in enumerate(groups):
        (own,), (other,) = group.examples, groups[at - 1].examples
        start = other.first_label
        prompt, reply = slice(own.first_label), slice(start, start + group.columns["room"])
        ids = np.concatenate([own.input_ids[prompt], other.input_ids[reply]])
        labels = np.concatenate([own.labels[prompt], other.labels[reply]])
        found.append(Group((Example(ids, labels),), group.index))
    return found


class KtoObjective(Objective):
    """A reply's reward is `beta` times its log-ratio. `chosen` in a metric's name means the desirable replies."""

    metric_names = (*PairwiseObjective.metric_names, "kl", "desirable_share")
    pairs_up_groups = True

    @classmethod
    def compares_groups(cls, job: Job) -> bool:
        return True

    @classmethod
    def reference_groups(cls, groups: Sequence[Group]) -> Sequence[Group]:
        return [*groups, *_mismatched(groups)]

    def divisor(self, group: Group) -> float:
        return 1

    def prepare(self, groups: Sequence[Group], budget: int) -> Sequence[Group]:
        pairs = _mismatched(groups)
        policy = summed_log_probs(self.policy, pairs, budget)
        ratios = [policy[example_key(pair.examples[0])] - self.reference_of(pair)[0] for pair in pairs]
        baseline = max(sum(ratios) / len(ratios), 0.0)
        return [
            replace(group, extras=Extras(self.reference_of(group), baseline=baseline)) for group in groups
        ]

    def loss(self, model: Any, inputs: Inputs, groups: Sequence[Group]) -> Loss:
        log_probs, options = self.forward.log_probs(model, inputs).per_example(), self.options
        reference = log_probs.new_tensor([sum(group.extras.reference) for group in groups])
        baseline = log_probs.new_tensor([group.extras.baseline for group in groups])
        good = log_probs.new_tensor([group.columns.get("desirable", True) for group in groups])
        bad, sign, reward = 1 - good, 2 * good - 1, options["beta"] * (log_probs - reference)
        weights = good * options["desirable_weight"] + bad * options["undesirable_weight"]
        return Loss.of(
            weights * torch.sigmoid(sign * (options["beta"] * baseline - reward)),
            reward_accuracy=accuracy(sign * reward),
            reward_margin=torch.zeros_like(reward),  # `summarize` takes it from two means.
            chosen_reward=good * reward,
            rejected_reward=bad * reward,
            chosen_log_prob=good * log_probs,
            rejected_log_prob=bad * log_probs,
            kl=baseline,
            desirable_share=good,
        )

    def summarize(self, means: Mapping[str, float]) -> dict[str, float]:
        """Averages the desirable and the undesirable replies' metrics separately. A kind without rows gets none."""
        found = dict(means)
        for side, share in (("chosen", means["desirable_share"]), ("rejected", 1 - means["desirable_share"])):
            for name in (f"{side}_reward", f"{side}_log_prob"):
                if share:
                    found[name] /= share
                else:
                    del found[name]
        if 0 < means["desirable_share"] < 1:
            found["reward_margin"] = found["chosen_reward"] - found["rejected_reward"]
        else:
            del found["reward_margin"]
        return found


OBJECTIVE = KtoObjective
