"""The logits at a micro-batch's labels, in a form from which any chunk of them can be computed."""

from typing import NamedTuple

from torch import Tensor

from shardrun.trainer.model.kernels.head import LogitRule


class LabelLogits(NamedTuple):
    """The logits are `rule` applied to `hidden @ weight.T + bias` or, without a `weight`, `hidden` itself."""

    hidden: Tensor
    """(labels, hidden_size), or else (labels, vocabulary). One example's labels are consecutive and in order."""
    targets: Tensor
    """(labels,): the labels themselves."""
    owners: Tensor
    """(labels,): the index of each label's example."""
    weight: Tensor | None = None
    bias: Tensor | None = None
    rule: LogitRule = LogitRule()

    @property
    def vocabulary(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)
