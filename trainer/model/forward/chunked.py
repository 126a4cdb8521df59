"""Running a causal language model on padded batches, without full logits."""

from typing import Any

import torch
from torch import Tensor

from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.model.forward.base import LabelValues, SupervisedLoss
from shardrun.trainer.model.forward.causal import CausalForward
from shardrun.trainer.model.forward.label_logits import LabelLogits
from shardrun.trainer.model.kernels.head import LogitRule, head_log_probs, head_loss
from shardrun.trainer.model.skeleton import base_of
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.model.towers import body_of


class ChunkedForward(CausalForward):
    """Runs the model without its head, and the chunked head on the positions that predict a label."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._bodies: dict[Any, Any] = {}

    def body(self, model: Any) -> Any:
        if model not in self._bodies:
            self._bodies[model] = body_of(base_of(model))
        return self._bodies[model]

    def hidden_states(self, model: Any, inputs: Inputs) -> Tensor:
        """Runs the model up to its head. Gives the hidden state that predicts each label: (labels, hidden_size)."""
        hidden = self.run_model(self.body(model), inputs)[0]
        return hidden.flatten(0, 1).index_select(0, inputs.labels.read_at)

    def _head_arguments(self, model: Any, inputs: Inputs) -> tuple[Any, ...]:
        hidden, head = self.hidden_states(model, inputs), base_of(model).get_output_embeddings()
        bias, kernel = getattr(head, "bias", None), getattr(head, "loss_kernel", None)
        return hidden, head.weight, bias, inputs.labels.targets, LogitRule.of(self.spec.config), kernel

    def label_logits(self, model: Any, inputs: Inputs) -> LabelLogits:
        hidden, weight, bias, targets, rule, _ = self._head_arguments(model, inputs)
        return LabelLogits(hidden, targets, inputs.labels.owners, weight, bias, rule)

    def log_probs(self, model: Any, inputs: Inputs) -> LabelValues:
        values = head_log_probs(*self._head_arguments(model, inputs))
        return LabelValues(values, inputs.labels.owners, inputs.labels.examples)

    def supervised_loss(self, model: Any, inputs: Inputs) -> SupervisedLoss:
        total, losses = head_loss(*self._head_arguments(model, inputs))
        return SupervisedLoss(
            total, LabelValues(losses, inputs.labels.owners, inputs.labels.examples).per_example()
        )
