"""Running a causal language model on packed rows: no padding, each shared prefix once, and no full logits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from shardrun.trainer.batching.balancing import GroupCost, bucket_by_length, pack
from shardrun.trainer.batching.batcher import Inputs
from shardrun.trainer.batching.packing import copy_rows, pack_examples
from shardrun.trainer.batching.prefixes import needed_tokens
from shardrun.trainer.batching.sequence_shards import shard_of
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.examples import Example
from shardrun.trainer.distributed.mesh import ContextGroup
from shardrun.trainer.model.forward.base import CrossEntropy, Forward, LogProbs, ModelRunner
from shardrun.trainer.model.forward.causal import CausalForward
from shardrun.trainer.model.forward.chunked import ChunkedForward
from shardrun.trainer.model.forward.last_layer import LastMlpOnLabels
from shardrun.trainer.model.forward.packable import (
    config_objection,
    has_adapted_head,
    longest_row,
    padded_reason,
)
from shardrun.trainer.model.forward.packing_check import PackingCheck
from shardrun.trainer.model.forward.rope_lengths import have_same_frequencies, switch_length
from shardrun.trainer.model.forward.separate_states import SeparateStates
from shardrun.trainer.model.kernels.attention import PACKED
from shardrun.trainer.model.kernels.mixer_checks import check_mixers, without_state_kernels
from shardrun.trainer.model.kernels.table import without_kernels
from shardrun.trainer.model.recurrent import chunk_length, mixers_of
from shardrun.trainer.model.skeleton import base_of, layers_of
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.model.towers import body_of, set_attention


def _without_packing(plan: Plan, objection: str, attention: str) -> Plan:
    reasons = {
        "fast_path": padded_reason(objection),
        "share_prefix": "Padded examples share no prefix.",
        "attention": "Padded examples use the model's own attention.",
        "context_parallel": "Padded examples cannot be split over ranks.",
    }
    changes = {
        "fast_path": False,
        "share_prefix": False,
        "state_kernels": False,
        "context_parallel": 1,
        "attention": attention,
        "failed_checks": plan.failed_checks | {"packing": objection},
    }
    return plan.model_copy(update={**changes, "reasons": plan.reasons | reasons})


def _without_chunks(plan: Plan, objection: str) -> Plan:
    changes = {
        "failed_checks": plan.failed_checks | {"chunked_loss": objection},
        "fused_kernels": [name for name in plan.fused_kernels if name != "cross_entropy"],
    }
    return plan.model_copy(update=changes)


class PackedForward(ChunkedForward):
    """Lays a micro-batch's examples end to end in one row. The model must have the `PACKED` attention.

    1. `collate` packs the examples into `input_ids` and `position_ids`, each (1, tokens).
    2. The model runs without its head, and hands the `Packing` to each attention layer:
       (1, tokens, hidden_size).
    3. The positions that predict a label are gathered: (labels, hidden_size).
    4. The chunked head turns those into losses or log-probabilities: (labels,).

    Under context parallelism each rank runs these steps on its stretch of the row, and `label_logits` covers only
    the labels that are read there.

    `own_attention` is the attention implementation that the model was loaded with, which generation needs.
    """

    padded_class: ClassVar[type[CausalForward]] = CausalForward
    """What packing is checked against, and what runs in its place if that fails."""

    def __init__(
        self, spec: ModelSpec, device: torch.device, plan: Plan, own_attention: str, chunk: int
    ) -> None:
        """`chunk` is 0 for a model without mixers, and else the multiple that they round a sequence up to."""
        super().__init__(spec, device, plan)
        self.share_prefix, self._kernel = plan.share_prefix, plan.attention
        self._own_attention, self._state_kernels = own_attention, plan.state_kernels
        self._batch_multiple = 0 if plan.state_kernels else chunk

    @classmethod
    def _checked(cls, check: PackingCheck, plan: Plan) -> tuple["PackedForward", Plan] | str:
        """Tries the planned kernels, and then plainer ones. Returns the first pass that is right, or the last fault."""
        spec, runner = check.padded.spec, check.runner
        mixers = mixers_of(body := body_of(base_of(runner.model)))
        LastMlpOnLabels(layers_of(body)[-1])
        if mixers:
            SeparateStates(body)
        while True:
            packed = cls(
                spec, runner.ranks.device, plan, check.own_attention, chunk_length(mixers) * bool(mixers)
            )
            packed.context = ContextGroup.of(runner.ranks, plan.context_parallel)
            objection = check.objection(packed, carries_state=bool(mixers))
            if objection is None:
                return packed, plan
            if not plan.state_kernels and plan.attention != "flash":
                return objection
            if plan.state_kernels:
                plan = without_state_kernels(plan, objection)
            else:
                plan = without_kernels(plan, {"flash_attention": objection})

    @classmethod
    def for_model(
        cls, spec: ModelSpec, runner: ModelRunner, plan: Plan, longest: int, trains: bool
    ) -> tuple[Forward, Plan]:
        """Packs if the plan does, and if that reproduces the model's own loss and gradients.

        Otherwise it returns a padded pass, with the chunked head if that is right, and a plan that says why. A
        collective.
        """
        model, device = base_of(runner.model), runner.ranks.device
        plan = check_mixers(runner.model, spec, plan, runner.ranks, trains)
        padded = cls.padded_class(spec, device)
        own_attention = model.config.get_text_config()._attn_implementation
        check = PackingCheck(runner, padded, own_attention, plan, longest, trains)
        if plan.fast_path is not False:
            found = config_objection(model, longest) or cls._checked(check, plan)
            set_attention(model, own_attention if isinstance(found, str) else PACKED)
            if not isinstance(found, str):
                matched = "loss and gradients" if trains else "loss"
                reason = f"Examples run packed, without padding; that matched the model's own {matched}."
                changes = {"fast_path": True, "reasons": found[1].reasons | {"fast_path": reason}}
                return found[0], found[1].model_copy(update=changes)
            plan = _without_packing(plan, found, own_attention)
        if has_adapted_head(model) or model.get_output_embeddings() is None:
            return padded, plan
        chunked = ChunkedForward(spec, device, plan)
        objection = check.head_objection(chunked)
        return (padded, _without_chunks(plan, objection)) if objection else (chunked, plan)

    def _cut_short(self, costs: Sequence[GroupCost], budget: int) -> list[list[GroupCost]]:
        budget *= self.context.size
        budget = min(budget, longest_row(self.spec.config) or budget)
        return (
            bucket_by_length(costs, budget, self._batch_multiple)
            if self._batch_multiple
            else pack(costs, budget)
        )

    def collate(self, examples: Sequence[Example]) -> tuple[Inputs, int]:
        config, lengths = self.spec.config, [len(example.input_ids) for example in examples]
        shares = self.share_prefix and have_same_frequencies(config, lengths)
        inputs = pack_examples(examples, shares, self._kernel)
        if switch := switch_length(config):
            each_token = [max(lengths)] * inputs["input_ids"].numel()
            if not shares:
                each_token = np.repeat(lengths, [len(needed_tokens(each)) for each in examples]).tolist()
            inputs["rope_lengths"] = torch.tensor([each_token]).clamp(min=switch)
        inputs["packing"].state_kernels = self._state_kernels
        return (
            shard_of(inputs, self.context) if self.context.size > 1 else (inputs, inputs["input_ids"].numel())
        )

    def hidden_states(self, model: Any, inputs: Inputs) -> Tensor:
        packing = inputs["packing"]
        packing.device, packing.used_positions = inputs["input_ids"].device, inputs["used_positions"]
        arguments = {"position_ids": inputs["position_ids"], "packing": packing}
        hidden = self.run_model(self.body(model), inputs, **arguments)[0]  # (1, tokens, hidden_size)
        return copy_rows(hidden[0], inputs["read_at"])

    def of_whole_row(self, values: Tensor, inputs: Inputs) -> LogProbs:
        """Joins the values at this rank's labels with those of the other ranks that share the row."""
        if self.context.size == 1:
            return LogProbs(values, inputs["owners"], inputs["examples"])
        owners = inputs["all_owners"]
        placed = values.new_zeros(len(owners)).index_copy(0, inputs["label_places"], values)
        return LogProbs(self.context.summed(placed), owners, inputs["examples"])

    def log_probs(self, model: Any, inputs: Inputs) -> LogProbs:
        return self.of_whole_row(super().log_probs(model, inputs).values, inputs)

    def cross_entropy(self, model: Any, inputs: Inputs) -> CrossEntropy:
        found = super().cross_entropy(model, inputs)
        return CrossEntropy(self.context.summed(found.total), self.context.summed(found.per_example))

    @contextmanager
    def generating(self, model: Any) -> Iterator[None]:
        set_attention(base_of(model), self._own_attention)
        try:
            yield
        finally:
            set_attention(base_of(model), PACKED)
