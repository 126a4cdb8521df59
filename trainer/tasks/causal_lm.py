"""Next-token prediction: flat and unpadded where the model allows it, else padded."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.causal import CausalEncoding
from shardrun.trainer.data.causal_prompts import prompt_reader
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.encoding import Encoded
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.micro_batches import Item, pack
from shardrun.trainer.data.prefixes import group_by_prefix, needed_tokens, ungrouped
from shardrun.trainer.model import fast_path_check as check
from shardrun.trainer.model.head import LogitRule, head_loss
from shardrun.trainer.model.last_layer import LastMlpOnLabels
from shardrun.trainer.model.packing import flatten
from shardrun.trainer.model.skeleton import base_of, layers_of
from shardrun.trainer.tasks.base import Batch, Details, Losses, Piece, Task

if TYPE_CHECKING:
    from shardrun.trainer.backends.base import Backend

log = logging.getLogger(__name__)


class CausalLm(Task):
    auto_class = "AutoModelForCausalLM"
    peft_type = "CAUSAL_LM"
    score_names = ("perplexity",)
    generates = True

    flat = False
    share_prefix = False
    kernel = "sdpa"

    def encoding(self) -> CausalEncoding:
        return CausalEncoding(self.job, self.vocabulary, self.config)

    def blank_example(self) -> Example:
        return Example(np.zeros(2, dtype=np.int64), np.zeros(2, dtype=np.int64))

    def label_count(self, example: Example) -> int:
        return int(np.count_nonzero(example.labels[1:] != IGNORED))

    def items(self, examples: Sequence[Example]) -> list[Item]:
        rows = [needed_tokens(example) for example in examples]
        text = self.config.get_text_config()
        width, depth = getattr(text, "hidden_size", 1024), getattr(text, "num_hidden_layers", 24)
        items = []
        for group, (prefix, members) in enumerate(
            group_by_prefix(rows) if self.share_prefix else ungrouped(len(rows))
        ):
            for member in members:
                own = len(rows[member]) - prefix
                # A block holds about 12 width² weights; the head and attention are counted against that.
                head = self.label_count(examples[member]) * text.vocab_size / (12 * width * depth)
                items.append(Item(member, own, group, prefix, head + own * (prefix + own / 2) / (4 * width)))
        return items

    def micro_batches(self, items: Sequence[Item], budget: int) -> list[list[Item]]:
        switch = check.rope_switch_length(self.config)
        alone = [item for item in items if switch and item.own + item.prefix >= switch]
        rest = [item for item in items if item not in alone]
        together = pack(rest, budget) if self.flat else super().micro_batches(rest, budget)
        return [[item] for item in alone] + together

    def pieces(self, example: Example) -> list[Piece]:
        trained = [False, *(example.labels[1:] != IGNORED).tolist()]
        runs = groupby(range(len(trained)), trained.__getitem__)
        return [Piece(self.as_text(example.input_ids[list(places)]), is_on) for is_on, places in runs]

    def collate(self, examples: Sequence[Example]) -> Batch:
        inputs = flatten(examples, self.share_prefix, self.kernel) if self.flat else self._stacked(examples)
        return Batch(inputs, inputs["input_ids"].numel())

    def _stacked(self, examples: Sequence[Example]) -> dict[str, Any]:
        rows = [needed_tokens(example) for example in examples]
        targets = [example.labels[1 : len(row) + 1] for example, row in zip(examples, rows, strict=True)]
        # Padding on the right needs no mask: a causal model never looks there.
        return {"input_ids": self.padded(rows, 0), "targets": self.padded(targets, IGNORED)}

    def loss(self, model: Any, inputs: dict[str, Any]) -> Losses:
        if not self.flat:
            losses = _own_losses(model, inputs)
            return Losses(losses.sum(), losses.detach().sum(dim=1))
        total, losses = self._flat_losses(model, inputs)
        return Losses(total, losses.new_zeros(inputs["examples"]).index_add_(0, inputs["owners"], losses))

    def _flat_losses(self, model: Any, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        model, packing = base_of(model), inputs["packing"]
        packing.device, packing.used_positions = inputs["input_ids"].device, inputs["used_positions"]
        hidden = model.base_model(
            input_ids=inputs["input_ids"],
            position_ids=inputs["position_ids"],
            use_cache=False,
            packing=packing,
        )[0]
        labelled = hidden[0].index_select(0, inputs["read_at"])
        return head_loss(
            labelled, model.get_output_embeddings(), inputs["targets"], LogitRule.of(self.config)
        )

    def adapt(self, backend: Backend, plan: Plan, longest: int) -> Plan:
        model = base_of(backend.model)
        LastMlpOnLabels(layers_of(model)[-1])
        self.share_prefix = plan.share_prefix
        self._own_attention = model.config._attn_implementation
        reasons = dict(plan.reasons)
        objection = check.config_objection(self.config, longest)
        if hasattr(model.get_output_embeddings(), "lora_A"):
            objection = "its output head has an adapter"
        for kernel in (
            () if objection else dict.fromkeys((plan.attention, plan.attention.replace("flash", "sdpa")))
        ):
            if objection:
                reasons["attention"] = f"The flash kernel failed its check: {objection}."
            self.kernel = kernel
            objection = next(filter(None, backend.ranks.gather(self._try_flat(backend, plan, longest))), None)
            if objection is None:
                self.flat = True
                reasons["fast_path"] = "Examples run end to end, unpadded; that matched the model's own loss."
                return plan.model_copy(update={"fast_path": True, "attention": kernel, "reasons": reasons})
        model.set_attn_implementation(self._own_attention)
        self.share_prefix = False
        reasons["fast_path"] = f"Examples run padded and sorted by length, because {objection}."
        reasons["share_prefix"] = "Padded examples share no prefix."
        reasons["attention"] = "Padded examples use the model's own attention."
        changes = {"fast_path": False, "share_prefix": False, "attention": self._own_attention}
        return plan.model_copy(update={**changes, "reasons": reasons})

    def _try_flat(self, backend: Backend, plan: Plan, longest: int) -> str | None:
        from shardrun.trainer.model.attention import FLAT

        model = base_of(backend.model)
        examples = check.probe_examples(self.config.get_text_config().vocab_size)
        stacked, flat = self._stacked(examples), flatten(examples, self.share_prefix, self.kernel)
        model.set_attn_implementation(self._own_attention)
        own = backend.infer(_own_losses, stacked).cpu()[stacked["targets"] != IGNORED]

        def attempt(model: Any, inputs: dict[str, Any]) -> Tensor | str:
            # Caught inside the backend's forward pass, so that sharding sees that pass end normally.
            try:
                return self._flat_losses(model, inputs)[1].cpu()
            except Exception as error:
                log.debug("The flat forward pass failed", exc_info=True)
                return str(error).partition("\n")[0] or type(error).__name__

        model.set_attn_implementation(FLAT)
        losses = backend.infer(attempt, flat)
        if isinstance(losses, str):
            return losses
        if not flat["packing"].windows_seen:
            return "its attention cannot be replaced"
        windows = check.window_objection(self.config, flat["packing"].windows_seen, longest)
        return windows or check.loss_objection(losses, own, plan.precision)

    def prompt_of(self, example: Example, details: Details) -> Sequence[int] | None:
        return (
            example.input_ids[: details["prompt_length"]].tolist() if details.get("prompt_length") else None
        )

    def typed_input(self, encoding: CausalEncoding, text: Any, second: str | None) -> list[Encoded]:
        return [Encoded(encoding.encode_prompt(text if second is None else f"{text}\n\n{second}"), [], 0)]

    def row_input(self, encoding: CausalEncoding, columns: Columns) -> Callable[[Details], list[Encoded]]:
        prompt_in = prompt_reader(encoding, columns)
        return lambda row: [Encoded(prompt_in(row), [], 0)]

    @contextmanager
    def own_forward(self, model: Any) -> Iterator[None]:
        model = base_of(model)
        current = model.config._attn_implementation
        model.set_attn_implementation(self._own_attention if self.flat else current)
        try:
            yield
        finally:
            model.set_attn_implementation(current)


def _own_losses(model: Any, inputs: dict[str, Any]) -> Tensor:
    logits = model(input_ids=inputs["input_ids"], use_cache=False).logits
    targets = inputs["targets"]
    return cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none").view_as(targets)


TASK = CausalLm
