"""The interface by which the loop knows a task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.micro_batches import Item, stack
from shardrun.trainer.model.files import ModelFiles, load_config

if TYPE_CHECKING:
    from shardrun.trainer.backends.base import Backend
    from shardrun.trainer.data.columns import Columns
    from shardrun.trainer.data.encoding import Encoded, Encoding
    from shardrun.trainer.evaluation.tallies import Scored, Tally
    from shardrun.trainer.model.vocabulary import Vocabulary

Details = dict[str, Any]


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
    logits: torch.Tensor | None = None
    """What `Task.answer` predicts from, by example, detached."""


class Piece(NamedTuple):
    """A stretch of an example, as `shardrun data` shows it."""

    text: str
    trained: bool = False


class Task(ABC):
    auto_class: ClassVar[str]
    """The name of the transformers class that loads the model, such as `AutoModelForCausalLM`."""
    peft_type: ClassVar[str]
    score_names: ClassVar[tuple[str, ...]]
    """What an evaluation gives besides the loss and the hooks' scores."""
    generates: ClassVar[bool] = False
    """Whether it predicts by writing text from `prompt_of`, rather than by `answer`."""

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

    def configure(self, label_names: Sequence[str]) -> None:
        """Writes what the data decides into the model's config."""
        if label_names:
            self.config.id2label = dict(enumerate(label_names))
            self.config.label2id = {name: index for index, name in enumerate(label_names)}

    @abstractmethod
    def pieces(self, example: Example) -> list[Piece]: ...

    def as_text(self, ids: Sequence[int] | np.ndarray) -> str:
        return self.vocabulary.tokenizer.decode(list(map(int, ids)), clean_up_tokenization_spaces=False)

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

    def tallies(self) -> list[Tally]:
        """The scores that its field reports, besides the loss."""
        return []

    def prompt_of(self, example: Example, details: Details) -> Sequence[int] | None:
        """The tokens to generate from, if the example has something to generate."""
        return example.input_ids.tolist()

    def stop_ids(self, model: Any) -> list[int]:
        own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        own = own if isinstance(own, list) else [] if own is None else [own]
        return list(dict.fromkeys([*self.vocabulary.stop_ids, *own]))

    def answer(self, windows: Sequence[tuple[Details, Any]]) -> Scored:
        """One row's `prediction`, from the details and the logits of each of its examples."""
        raise NotImplementedError(f"{self.job.task} predicts by generating")

    def shown(self, example: Example, details: Details) -> Scored:
        """The row's `input` and its `reference` or `references`, to be written beside the prediction."""
        raise NotImplementedError(f"{self.job.task} predicts by generating")

    def in_words(self, answer: Scored) -> str:
        return str(answer["prediction"])

    @abstractmethod
    def typed_input(self, encoding: Any, text: Any, second: str | None) -> list[Encoded]:
        """The examples to predict from, for what a person typed."""

    @abstractmethod
    def row_input(self, encoding: Any, columns: Columns) -> Callable[[dict[str, Any]], list[Encoded]]:
        """The same for each row of a file, which need not hold the answer."""

    def padded(self, rows: Sequence[np.ndarray], fill: int) -> torch.Tensor:
        width = -(-max(len(row) for row in rows) // self.pad_multiple) * self.pad_multiple
        table = np.full((len(rows), width), fill, dtype=np.int64)
        for index, row in enumerate(rows):
            table[index, : len(row)] = row
        return torch.from_numpy(table)
