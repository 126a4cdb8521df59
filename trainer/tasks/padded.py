"""What the tasks that run right-padded batches share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.tasks.base import Losses, Task


class PaddedTask(Task):
    def configure(self, label_names: Sequence[str]) -> None:
        super().configure(label_names)
        # A decoder used as a classifier finds each text's last token by this id.
        self.config.pad_token_id = self.vocabulary.pad_id

    def model_inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        inputs = {
            "input_ids": self.padded([example.input_ids for example in examples], self.vocabulary.pad_id),
            "attention_mask": self.padded([np.ones_like(example.input_ids) for example in examples], 0),
        }
        types = [example.token_type_ids for example in examples if example.token_type_ids is not None]
        if len(types) == len(examples) and getattr(self.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = self.padded(types, 0)
        return inputs

    def blank_tokens(self) -> np.ndarray:
        return np.array(self.vocabulary.tokenizer("a")["input_ids"], dtype=np.int64)


def without_labels(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != "labels"}


def summed_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> Losses:
    """`logits` has the shape of `labels` and then the classes. The first dimension is the examples."""
    losses = functional.cross_entropy(
        logits.flatten(0, -2).float(), labels.flatten(), ignore_index=IGNORED, reduction="none"
    )
    per_example = losses.view(len(labels), -1).sum(1)
    return Losses(per_example.sum(), per_example.detach(), logits.detach())
