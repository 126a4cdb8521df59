"""Running a causal language model on padded batches, without full logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardrun.trainer.batching.batcher import Inputs
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.examples import Example
from shardrun.trainer.model.forward.base import CrossEntropy, LogProbs
from shardrun.trainer.model.forward.causal import CausalForward
from shardrun.trainer.model.forward.label_logits import LabelLogits
from shardrun.trainer.model.kernels import liger
from shardrun.trainer.model.kernels.head import LogitRule, head_log_probs, head_loss
from shardrun.trainer.model.skeleton import base_of
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.model.towers import body_of


class ChunkedForward(CausalForward):
    """Runs the model without its head, and the chunked head on the positions that predict a label."""

    def __init__(self, spec: ModelSpec, device: torch.device, plan: Plan) -> None:
        super().__init__(spec, device)
        self._loss_kernel = liger.cross_entropy if "cross_entropy" in plan.fused_kernels else None
        self._bodies: dict[Any, Any] = {}

    def body(self, model: Any) -> Any:
        if model not in self._bodies:
            self._bodies[model] = body_of(base_of(model))
        return self._bodies[model]

    def collate(self, examples: Sequence[Example]) -> tuple[Inputs, int]:
        inputs, tokens = super().collate(examples)
        labels, labelled = inputs["labels"], inputs["labelled"]
        read = {"targets": labels.flatten()[labelled], "owners": labelled // labels.shape[1]}
        return inputs | read | {"examples": len(examples)}, tokens

    def hidden_states(self, model: Any, inputs: Inputs) -> Tensor:
        """Runs the model up to its head. Gives the hidden state that predicts each label: (labels, hidden_size)."""
        hidden = self.run_model(self.body(model), inputs)[0]
        return hidden.flatten(0, 1).index_select(0, inputs["labelled"])

    def _head_arguments(self, model: Any, inputs: Inputs) -> tuple[Any, ...]:
        hidden, head = self.hidden_states(model, inputs), base_of(model).get_output_embeddings()
        bias, rule = getattr(head, "bias", None), LogitRule.of(self.spec.config)
        return hidden, head.weight, bias, inputs["targets"], rule, self._loss_kernel

    def label_logits(self, model: Any, inputs: Inputs) -> LabelLogits:
        hidden, weight, bias, targets, rule, _ = self._head_arguments(model, inputs)
        return LabelLogits(hidden, targets, inputs["owners"], weight, bias, rule)

    def log_probs(self, model: Any, inputs: Inputs) -> LogProbs:
        return LogProbs(
            head_log_probs(*self._head_arguments(model, inputs)), inputs["owners"], inputs["examples"]
        )

    def cross_entropy(self, model: Any, inputs: Inputs) -> CrossEntropy:
        total, losses = head_loss(*self._head_arguments(model, inputs))
        return CrossEntropy(
            total, losses.new_zeros(inputs["examples"]).index_add_(0, inputs["owners"], losses)
        )
