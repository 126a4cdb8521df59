"""Odds ratio preference optimization (Hong et al. 2024, arXiv:2403.07691), which needs no reference model.

With p the exponential of a reply's mean log-probability, and odds = p / (1 - p):

    cross-entropy of the chosen side - beta log sigmoid(log odds(chosen) - log odds(rejected))

As in TRL, the cross-entropy is the mean over the step's chosen sequences, their prompts included.
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from shardrun.trainer.objectives.pairwise import PairwiseObjective, Side


def _log_odds(side: Side) -> Tensor:
    mean = (side.log_prob / side.length).clamp(max=-1e-8)  # A certain reply's odds would be infinite.
    return mean - (-mean.expm1()).log()


class OrpoObjective(PairwiseObjective):
    """A reply's reward is `beta` times its mean log-probability."""

    def reward(self, side: Side) -> Tensor:
        return self.options["beta"] * side.log_prob / side.length

    def pair_loss(self, chosen: Side, rejected: Side) -> Tensor:
        return chosen.cross_entropy - self.options["beta"] * logsigmoid(
            _log_odds(chosen) - _log_odds(rejected)
        )


OBJECTIVE = OrpoObjective
