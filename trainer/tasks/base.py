"""The interface by which the loop knows a task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.examples import IGNORED, Example, PreparedData
from shardrun.trainer.data.micro_batches import Item, stack
from shardrun.trainer.model.files import ModelFiles, load_config

if TYPE_CHECKING:
    from shardrun.trainer.backends.base import Backend
    from shardrun.trainer.data.encoding import Encoding
    from shardrun.trainer.model.vocabulary import Vocabulary


@dataclass(frozen=True)
class Batch:
    """One micro-batch. Tensors among `inputs` are moved to the device; other values pass as they are."""

    inputs: dict[str, Any]
    computed_tokens: int


class Losses(NamedTuple):
    total: torch.Tensor
    """The sum over the batch's labels, in fp32. It carries the gradient."""
    per_example: torch.Tensor
    """The same sum for each example, in the order given to `collate`, detached."""


class Task(ABC):
    auto_class: ClassVar[str]
    """The name of the transformers class that loads the model, such as `AutoModelForCausalLM`."""
    peft_type: ClassVar[str]

    def __init__(self, job: Job, files: ModelFiles) -> None:
        self.job = job
        self.files = files
        self.config = load_config(job, files)
        self.pad_multiple = 1

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Loaded on first use: a plan needs no tokenizer."""
        from shardrun.trainer.model.vocabulary import load_vocabulary

        return load_vocabulary(self.job, self.files, self.config)

    @abstractmethod
    def encoding(self) -> Encoding:
        """How rows become examples."""

    def configure(self, data: PreparedData) -> None:
        """Writes what the data decides, such as label names, into the model's config."""
        if data.label_names:
            self.config.id2label = dict(enumerate(data.label_names))
            self.config.label2id = {name: index for index, name in enumerate(data.label_names)}

    @abstractmethod
    def collate(self, examples: Sequence[Example]) -> Batch: ...

    @abstractmethod
    def loss(self, model: Any, inputs: dict[str, Any]) -> Losses:
        """Runs inside the backend's forward pass, so sharded weights are gathered as they are used."""

    @abstractmethod
    def blank_example(self) -> Example:
        """A tiny valid example. With weight 0 it lets a rank that has no work join the collectives."""

    def label_count(self, example: Example) -> int:
        """What the example adds to the loss's divisor."""
        return int(np.count_nonzero(example.labels != IGNORED))

    def token_count(self, example: Example) -> int:
        return len(example.input_ids)

    def items(self, examples: Sequence[Example]) -> list[Item]:
        """What each example costs."""
        return [Item(position, self.token_count(example)) for position, example in enumerate(examples)]

    def micro_batches(self, items: Sequence[Item], budget: int) -> list[list[Item]]:
        return stack(items, budget, self.pad_multiple)

    def adapt(self, backend: Backend, plan: Plan, longest: int) -> Plan:
        """Called on every rank once the model is loaded. Returns the plan as it will really run."""
        return plan

    def own_forward(self, model: Any) -> AbstractContextManager[None]:
        """Inside this, the model takes ordinary padded inputs, as generation needs."""
        return nullcontext()

    def padded(self, rows: Sequence[np.ndarray], fill: int) -> torch.Tensor:
        width = -(-max(len(row) for row in rows) // self.pad_multiple) * self.pad_multiple
        table = np.full((len(rows), width), fill, dtype=np.int64)
        for index, row in enumerate(rows):
            table[index, : len(row)] = row
        return torch.from_numpy(table)
