"""Running a decoder whose head gives one number, a score, in place of the next token's logits.

An example's labels only mark where the score is read: as for a language model, the output at a position is read
if the next position has a label. So packing, shared prefixes and their check work unchanged.
"""

from typing import Any

from torch import Tensor

from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.model.forward.base import Forward, LabelValues, SupervisedLoss
from shardrun.trainer.model.forward.causal import CausalForward
from shardrun.trainer.model.forward.packed import PackedForward
from shardrun.trainer.model.skeleton import base_of


def _scores(model: Any, hidden: Tensor) -> Tensor:
    """The head's output for each of `hidden`: from (labels, hidden_size) to (labels,)."""
    return base_of(model).score(hidden)[:, 0].float()


def _with_logits(found: LabelValues) -> LabelValues:
    """Adds each example's score as its `logits`, (examples, 1)."""
    return found._replace(logits=found.per_example().detach()[:, None])


class PaddedScoreForward(CausalForward):
    """Scores right-padded batches."""

    def outputs(self, model: Any, inputs: Inputs) -> LabelValues:
        hidden = self.run_model(base_of(model).base_model, inputs)[0]
        scores = _scores(model, hidden.flatten(0, 1)[inputs.labels.read_at])
        return _with_logits(LabelValues(scores, inputs.labels.owners, inputs.labels.examples))


class PackedScoreForward(PackedForward):
    """Scores packed rows, in which the prompt of several replies is computed once."""

    padded_class = PaddedScoreForward

    def outputs(self, model: Any, inputs: Inputs) -> LabelValues:
        return _with_logits(self.of_whole_row(_scores(model, self.hidden_states(model, inputs)), inputs))

    def supervised_loss(self, model: Any, inputs: Inputs) -> SupervisedLoss:
        return Forward.supervised_loss(self, model, inputs)
