"""Simple preference optimization (Meng et al. 2024, arXiv:2405.14734), which needs no reference model.

-log sigmoid(reward(chosen) - reward(rejected) - gamma)
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from shardrun.trainer.objectives.pairwise import PairwiseObjective, Side


class SimpoObjective(PairwiseObjective):
    """A reply's reward is `beta` times its mean log-probability."""

    def reward(self, side: Side) -> Tensor:
        return self.options["beta"] * side.log_prob / side.length

    def pair_loss(self, chosen: Side, rejected: Side) -> Tensor:
        return -logsigmoid(self.reward(chosen) - self.reward(rejected) - self.options["gamma"])


OBJECTIVE = SimpoObjective
