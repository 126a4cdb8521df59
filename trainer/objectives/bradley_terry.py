"""The loss of a reward model (Ouyang et al. 2022, arXiv:2203.02155), with Llama 2's margin (arXiv:2307.09288).

-log sigmoid(score(chosen) - score(rejected) - the row's margin)
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from shardrun.trainer.objectives.pairwise import PairwiseObjective, Side


class BradleyTerryObjective(PairwiseObjective):
    """A reply's reward is the model's score."""

    metric_names = PairwiseObjective.metric_names[:4]

    def reward(self, side: Side) -> Tensor:
        return side.score

    def pair_loss(self, chosen: Side, rejected: Side) -> Tensor:
        return -logsigmoid(self.reward(chosen) - self.reward(rejected) - chosen.margin)


OBJECTIVE = BradleyTerryObjective
