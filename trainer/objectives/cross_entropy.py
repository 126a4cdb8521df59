"""Supervised fine-tuning: the mean loss over all the labels of a step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.data.examples import Group
from shardrun.trainer.objectives.base import Loss, Objective, sum_by_group


class CrossEntropyObjective(Objective):
    """The cross-entropy or, for regression, the squared error. Every label weighs the same in any example."""

    is_cross_entropy = True

    def divisor(self, group: Group) -> float:
        return self.label_count(group)

    def loss(self, model: Any, inputs: Inputs, groups: Sequence[Group]) -> Loss:
        found = self.forward.supervised_loss(model, inputs)
        return Loss(found.total, sum_by_group(found.per_example, groups), logits=found.logits)


class WeightedCrossEntropy(Objective):
    """The mean in which each label counts by its class's weight, as in torch's `cross_entropy(weight=...)`."""

    def __init__(self, plain: Objective, class_weights: np.ndarray) -> None:
        super().__init__(plain.job, plain.policy)
        self._plain, self._class_weights = plain, class_weights

    def for_evaluation(self) -> Objective:
        return self._plain

    def _weights(self, groups: Sequence[Group]) -> np.ndarray:
        examples = (example for group in groups for example in group.examples)
        return np.concatenate([self.forward.label_weights(each, self._class_weights) for each in examples])

    def divisor(self, group: Group) -> float:
        return float(self._weights([group]).sum())

    def loss(self, model: Any, inputs: Inputs, groups: Sequence[Group]) -> Loss:
        found = self.forward.log_probs(model, inputs)
        weighted = -found.values * found.values.new_tensor(self._weights(groups))
        return Loss.of(sum_by_group(found.per_example(weighted), groups), found.logits)


OBJECTIVE = CrossEntropyObjective
