"""The interface by which the loop knows a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.model.placement import DTYPES
from shardrun.trainer.ranks import Ranks

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Losses

T = TypeVar("T")
Inputs = dict[str, Any]

WEIGHT = "weight"


class Root(nn.Module):
    """What a backend wraps. All use of the model goes through its forward pass, where sharding gathers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor | None]) -> Tensor | None:
        return work()


class Backend(ABC):
    in_lockstep = False
    """Every forward or backward pass is a collective, so all ranks must make equally many."""

    def __init__(self, job: Job, plan: Plan, ranks: Ranks, model: Any) -> None:
        self.job, self.plan, self.ranks, self.model = job, plan, ranks, model
        self.dtype = DTYPES[plan.precision]
        self.shapes = {name: parameter.shape for name, parameter in self._trained().items()}
        """Of the trained parameters, whole."""
        self.wrapped: Any = Root(model)
        self.updates = 0
        """Steps that reached the weights."""
        self.waited_seconds = 0.0
        """For other ranks inside backward passes, where that can be told from work."""
        self.in_collective = False
        """Other ranks are waiting for this pass, so it cannot be abandoned and tried again."""
        self._training: bool | None = None

    def _trained(self) -> dict[str, nn.Parameter]:
        return {
            name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad
        }

    @abstractmethod
    def prepare(self, blocks: Iterable[nn.Module]) -> None:
        """Takes the model's blocks as they reach the device, wraps the model and builds the optimizer."""

    @abstractmethod
    def _backward(self, loss: Tensor) -> None: ...

    @abstractmethod
    def update(self, learning_rate: float) -> float:
        """Clips, steps and clears the gradients. Returns their norm before clipping.

        If that is not finite, the weights and the optimizer's state are left as they were.
        """

    @abstractmethod
    def state(self) -> Iterator[tuple[str, str]]:
        """The (parameter name, key) of each tensor of a checkpoint, in the same order on every rank."""

    @abstractmethod
    def read(self, name: str, key: str) -> Tensor:
        """One whole tensor: the fp32 `WEIGHT`, or a part of the optimizer's state. A collective."""

    @abstractmethod
    def write(self, name: str, key: str, values: Tensor) -> None:
        """The reverse. The model is sure to compute with a written weight only after the next update."""

    @abstractmethod
    def reset_optimizer(self, updates: int) -> None:
        """Forgets the weightless steps at the start. State that a checkpoint has is written afterwards."""

    @property
    @abstractmethod
    def loss_scale(self) -> float:
        """1 except in fp16."""

    @abstractmethod
    def set_loss_scale(self, scale: float) -> None: ...

    def discard_gradients(self) -> None:
        """Abandons a half-done step. Only possible while `in_collective` is false."""
        self.model.zero_grad()

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.ranks.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def _on_device(self, inputs: Inputs) -> Inputs:
        device = self.ranks.device
        return {
            key: value.to(device, non_blocking=device.type == "cuda") if isinstance(value, Tensor) else value
            for key, value in inputs.items()
        }

    def _set_training(self, training: bool) -> None:
        # The wrappers' own flags cannot say: a new one is in training mode around a model that is not.
        if self._training != training:
            self.wrapped.train(training)
            self._training = training

    def accumulate(
        self, loss: Callable[[Any, Inputs], Losses], inputs: Inputs, weight: float, last: bool
    ) -> Tensor:
        """Adds `weight` times this micro-batch's gradient to the sum over all ranks. Returns each example's loss."""
        results = []

        def work() -> Tensor:
            with self._autocast():
                results.append(loss(self.model, self._on_device(inputs)))
            return results[0].total

        self._set_training(True)
        self.in_collective = self.in_lockstep
        with self._accumulating(last):
            total = self.wrapped(work)
            self.in_collective = self.in_lockstep or (last and self.ranks.world_size > 1)
            # Every backend averages over the ranks. The last term turns a non-finite loss into
            # non-finite gradients, which `update` refuses, without waiting for the device to say so.
            self._backward(total * (weight * self.ranks.world_size + 0 * total.detach()))
        self.in_collective = False
        return results[0].per_example

    def infer(self, function: Callable[[Any, Inputs], T], inputs: Inputs) -> T:
        """`function(model, inputs)` with dropout off and no gradients. In lockstep, a collective."""
        results = []

        def work() -> None:
            with self._autocast():
                results.append(function(self.model, self._on_device(inputs)))

        self._set_training(False)
        with torch.no_grad():
            self._inference_root()(work)
        self.ranks.beat()
        return results[0]

    def _inference_root(self) -> Any:
        return self.wrapped
