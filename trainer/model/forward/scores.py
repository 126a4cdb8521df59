"""Running a decoder whose head gives one number, a score, in place of the next token's logits.

An example's labels only mark where the score is read: as for a language model, the output at a position is read
if the next position has a label. So packing, shared prefixes and their check work unchanged.
"""

from typing import Any

from torch import Tensor

from shardrun.trainer.batching.batcher import Inputs
from shardrun.trainer.model.forward.base import CrossEntropy, Forward, LogProbs
from shardrun.trainer.model.forward.causal import CausalForward
from shardrun.trainer.model.forward.packed import PackedForward
from shardrun.trainer.model.skeleton import base_of


def _scores(model: Any, hidden: Tensor) -> Tensor:
    """The head's output for each of `hidden`: from (labels, hidden_size) to (labels,)."""
    return base_of(model).score(hidden)[:, 0].float()


def _with_logits(found: LogProbs) -> LogProbs:
    """Adds each example's score as its `logits`, (examples, 1)."""
    return found._replace(logits=found.per_example().detach()[:, None])


class PaddedScoreForward(CausalForward):
    """Scores right-padded batches."""

    def log_probs(self, model: Any, inputs: Inputs) -> LogProbs:
        hidden = self.run_model(base_of(model).base_model, inputs)[0]
        labelled, (examples, width) = inputs["labelled"], inputs["labels"].shape
        return _with_logits(
            LogProbs(_scores(model, hidden.flatten(0, 1)[labelled]), labelled // width, examples)
        )


class PackedScoreForward(PackedForward):
    """Scores packed rows, in which the prompt of several replies is computed once."""

    padded_class = PaddedScoreForward

    def log_probs(self, model: Any, inputs: Inputs) -> LogProbs:
        return _with_logits(self.of_whole_row(_scores(model, self.hidden_states(model, inputs)), inputs))

    def cross_entropy(self, model: Any, inputs: Inputs) -> CrossEntropy:
        return Forward.cross_entropy(self, model, inputs)
