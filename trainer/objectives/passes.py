"""Running a built model on groups of examples, as objectives and the reference's pass do."""

from collections.abc import Sequence
from typing import Any

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.batching.batcher import Batcher
from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.data.examples import Group
from shardrun.trainer.model.build import BuiltModel
from shardrun.trainer.objectives.reference import example_key

Model = BuiltModel[Backend]


def batcher_for(model: Model, dummy_examples: int = 1) -> Batcher:
    """A rank that has no work joins the collectives with a tiny group of `dummy_examples` examples."""
    dummy = Group((model.forward.dummy_example(),) * dummy_examples)
    return Batcher(model.forward, dummy, model.backend.ranks, model.backend.in_lockstep)


def summed_log_probs(model: Model, groups: Sequence[Group], budget: int) -> dict[int, float]:
    """Each example's summed log-probability by its `example_key`, on every rank. A collective, without gradients."""

    def sums(module: Any, inputs: Inputs) -> list[float]:
        return model.forward.log_probs(module, inputs).per_example().tolist()

    mine: dict[int, float] = {}
    for batch in batcher_for(model).micro_batches(groups, budget):
        values = model.backend.infer(sums, batch.inputs)
        if not batch.is_dummy:
            keys = (example_key(example) for group in batch.groups for example in group.examples)
            mine.update(zip(keys, values, strict=True))
    return {key: value for part in model.backend.ranks.all_gather(mine) for key, value in part.items()}
