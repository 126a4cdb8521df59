"""What the tasks that read a text and put a small head on it share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.examples import Example
from shardrun.trainer.data.micro_batches import Item, stack
from shardrun.trainer.model.skeleton import base_of
from shardrun.trainer.model.unpadding import FAMILIES, can_unpad, unpad, unpadding_inputs
from shardrun.trainer.tasks.base import Batch
from shardrun.trainer.tasks.padded import PaddedTask

if TYPE_CHECKING:
    from shardrun.trainer.backends.base import Backend


class EncoderTask(PaddedTask):
    reads_first_token: ClassVar[bool] = False
    """Whether an encoder's head for this task looks at nothing else."""
    unpadded = False

    def adapt(self, backend: Backend, plan: Plan, longest: int) -> Plan:
        model = base_of(backend.model)
        self.unpadded = can_unpad(model)
        if self.unpadded:
            unpad(model, self.reads_first_token)
            reason = "The layers run on real tokens alone; only the attention sees padding."
        else:
            reason = (
                "Examples run padded and sorted by length. Padding is skipped with SDPA attention "
                f"in these encoders: {', '.join(FAMILIES)}."
            )
        return plan.model_copy(
            update={"fast_path": self.unpadded, "reasons": plan.reasons | {"fast_path": reason}}
        )

    def micro_batches(self, items: Sequence[Item], budget: int) -> list[list[Item]]:
        return stack(items, budget, self.pad_multiple, self.unpadded)

    def batch_of(self, examples: Sequence[Example], labels: Tensor) -> Batch:
        inputs = self.model_inputs(examples) | {"labels": labels}
        mask = inputs["attention_mask"]
        if self.unpadded:
            return Batch(inputs | unpadding_inputs(mask), int(mask.sum()))
        return Batch(inputs, mask.numel())
