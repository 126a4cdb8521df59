"""Direct preference optimization (Rafailov et al. 2023, arXiv:2305.18290), and two other losses of its margin.

With c and r the summed log-ratios of the chosen and the rejected reply to the reference model, and d = c - r:

    sigmoid   -(1 - e) log sigmoid(beta d) - e log sigmoid(-beta d), where e is `label_smoothing`
    hinge     max(0, 1 - beta d)                                     (Zhao et al. 2023, arXiv:2305.10425)
    ipo       (c / |chosen| - r / |rejected| - 1 / (2 beta))^2       (Azar et al. 2023, arXiv:2310.12036)

`sft_weight` adds that many times the mean cross-entropy of the step's chosen tokens.
"""

from torch import Tensor
from torch.nn.functional import logsigmoid, relu

from shardrun.trainer.objectives.pairwise import PairwiseObjective, Side


class DpoObjective(PairwiseObjective):
    """A reply's reward is `beta` times its log-ratio to the reference."""

    def reward(self, side: Side) -> Tensor:
        return self.options["beta"] * side.log_ratio

    def pair_loss(self, chosen: Side, rejected: Side) -> Tensor:
        margin, smoothing = self.reward(chosen) - self.reward(rejected), self.options["label_smoothing"]
        if self.options["loss"] == "ipo":
            per_token = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
            losses = (per_token - 1 / (2 * self.options["beta"])).square()
        elif self.options["loss"] == "hinge":
            losses = relu(1 - margin)
        else:
            losses = -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)
        return losses + self.options["sft_weight"] * chosen.cross_entropy


OBJECTIVE = DpoObjective
