"""Running a model on right-padded batches, through its own forward pass."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional

from shardrun.trainer.batching.balancing import GroupCost, bucket_by_length
from shardrun.trainer.batching.batcher import Inputs
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.model.forward.base import Forward, LogProbs, ModelRunner
from shardrun.trainer.model.forward.unpadding import FAMILIES, can_unpad, unpad, unpadding_inputs
from shardrun.trainer.model.skeleton import base_of
from shardrun.trainer.model.spec import ModelSpec


def label_inputs(labels: Tensor) -> Inputs:
    """The inputs that `label_log_probs` needs, for labels of (examples, ...) that are `IGNORED` where untrained.

    `labelled`, (labels,), indexes the trained ones among the flattened labels. Finding them here, on the CPU,
    avoids a synchronization with the device.
    """
    return {"labels": labels, "labelled": (labels.flatten() != IGNORED).nonzero()[:, 0]}


def without_labels(inputs: Inputs) -> Inputs:
    """The inputs without those of `label_inputs`, to be passed to the model as keywords."""
    return {name: value for name, value in inputs.items() if name not in ("labels", "labelled")}


def label_log_probs(logits: Tensor, inputs: Inputs) -> LogProbs:
    """Picks each label's log-probability from full logits, (examples, ..., classes), for labels of (examples, ...)."""
    labels, labelled = inputs["labels"], inputs["labelled"]
    losses = functional.cross_entropy(
        logits.flatten(0, -2).float(), labels.flatten(), ignore_index=IGNORED, reduction="none"
    )
    return LogProbs(-losses[labelled], labelled // labels[0].numel(), len(labels))


class PaddedForward(Forward):
    """The base class for models that take `input_ids` and an `attention_mask`, each (examples, width)."""

    def model_inputs(self, examples: Sequence[Example]) -> Inputs:
        """The padded `input_ids` and `attention_mask`, and `token_type_ids` if the model uses them."""
        inputs = {
            "input_ids": self.padded([example.input_ids for example in examples], self.spec.tokenizer.pad_id),
            "attention_mask": self.padded([np.ones_like(example.input_ids) for example in examples], 0),
        }
        types = [example.token_type_ids for example in examples if example.token_type_ids is not None]
        if len(types) == len(examples) and getattr(self.spec.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = self.padded(types, 0)
        return inputs

    def dummy_tokens(self) -> np.ndarray:
        return np.array(self.spec.tokenizer.hf("a")["input_ids"], dtype=np.int64)


class EncoderForward(PaddedForward):
    """Runs a model with a classification head, whose logits are (examples, ..., classes).

    This class serves one label for each token; other tasks override `labels`. Where the model allows it, its
    layers skip the padding.
    """

    reads_first_token: ClassVar[bool] = False
    """Whether an encoder's head for this task looks at nothing but each example's first token."""
    unpadded = False

    @classmethod
    def for_model(
        cls, spec: ModelSpec, runner: ModelRunner, plan: Plan, longest: int, trains: bool
    ) -> tuple[Forward, Plan]:
        forward, model = cls(spec, runner.ranks.device), base_of(runner.model)
        forward.unpadded = can_unpad(model)
        if forward.unpadded:
            unpad(model, cls.reads_first_token)
            reason = "The layers run on real tokens alone; only the attention sees padding."
        else:
            reason = (
                "Examples run padded and sorted by length. Padding is skipped with SDPA attention "
                f"in these encoders: {', '.join(FAMILIES)}."
            )
        changes = {"fast_path": forward.unpadded, "reasons": plan.reasons | {"fast_path": reason}}
        return forward, plan.model_copy(update=changes)

    def cut(self, costs: Sequence[GroupCost], budget: int) -> list[list[GroupCost]]:
        return bucket_by_length(costs, budget, self.pad_multiple, self.unpadded)

    def labels(self, examples: Sequence[Example]) -> Tensor:
        """The micro-batch's labels as (examples, ...)."""
        return self.padded([example.labels for example in examples], IGNORED)

    def collate(self, examples: Sequence[Example]) -> tuple[Inputs, int]:
        inputs = self.model_inputs(examples) | label_inputs(self.labels(examples))
        mask = inputs["attention_mask"]
        return (inputs | unpadding_inputs(mask), int(mask.sum())) if self.unpadded else (inputs, mask.numel())

    def log_probs(self, model: Any, inputs: Inputs) -> LogProbs:
        logits = model(**without_labels(inputs)).logits
        return label_log_probs(logits, inputs)._replace(logits=logits.detach())

    def dummy_example(self) -> Example:
        return Example(self.dummy_tokens(), np.zeros_like(self.dummy_tokens()))
