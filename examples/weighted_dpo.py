"""An objective of your own, which own-objective.yaml names: DPO in which each pair counts by its row's `weight`."""

from torch.nn.functional import logsigmoid


def weighted_dpo(log_probs, row, reference, beta=0.1):
    chosen, rejected = (side.sum() - before for side, before in zip(log_probs, reference, strict=True))
    margin = beta * (chosen - rejected)
    return -row.get("weight", 1) * logsigmoid(margin), {"margin": margin}
