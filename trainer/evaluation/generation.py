"""Batched generation that every backend can do, with a result that does not depend on the batches."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from transformers import LogitsProcessor, LogitsProcessorList

from shardrun.trainer.data.micro_batches import Item, share_out, stack

if TYPE_CHECKING:
    from shardrun.trainer.backends.base import Backend
    from shardrun.trainer.tasks.base import Task


class Request(NamedTuple):
    prompt: Sequence[int]
    seed: int | None = None
    """Of its own stream of random numbers. None is greedy or beam search."""


class _Noise(LogitsProcessor):
    """The largest logit after Gumbel noise is a sample. Drawn for each row apart, it ignores the batch."""

    def __init__(self, seeds: Sequence[int], temperature: float, device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._temperature = temperature

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        draws = [
            torch.rand(scores.shape[1], generator=each, device=scores.device) for each in self._generators
        ]
        return scores / self._temperature - torch.stack(draws).log().neg().log()


def _room(task: Task, prompt: Sequence[int]) -> int:
    """New tokens that a model with a table of positions has room for."""
    config, wanted = task.config.get_text_config(), task.job.eval.max_new_tokens
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or getattr(config, "rope_parameters", None):
        return wanted
    return max(1, min(wanted, positions - (1 if task.config.is_encoder_decoder else len(prompt))))


def _text(task: Task, prompt: Sequence[int], new: list[int], stop_ids: list[int]) -> str:
    tokenizer, end = (
        task.vocabulary.tokenizer,
        next((at for at, t in enumerate(new) if t in stop_ids), len(new)),
    )
    if task.config.is_encoder_decoder:
        return tokenizer.decode(new[:end], skip_special_tokens=True).strip()
    # Alone, a first token would lose its leading space under some tokenizers, and code its indentation.
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    before, whole = decode(list(prompt[-4:])), decode([*prompt[-4:], *new[:end]])
    return whole[len(before) :] if whole.startswith(before) else decode(new[:end])


def generate_batch(
    task: Task, backend: Backend, requests: Sequence[Request], temperature: float = 0.0, **options: Any
) -> list[str]:
    """The requests are all sampled, or none is."""
    width, pad = max(len(request.prompt) for request in requests), task.vocabulary.pad_id
    ids = torch.full((len(requests), width), pad)
    mask = torch.zeros_like(ids)
    for row, (prompt, _) in enumerate(requests):
        place = slice(len(prompt)) if task.config.is_encoder_decoder else slice(width - len(prompt), width)
        ids[row, place], mask[row, place] = torch.tensor(prompt), 1
    seeds = [request.seed for request in requests if request.seed is not None]
    stop_ids = task.stop_ids(backend.model)
    settings = {
        "do_sample": False,
        "num_beams": 1 if seeds else task.job.eval.num_beams,
        "max_new_tokens": min(_room(task, request.prompt) for request in requests),
        "eos_token_id": stop_ids or None,
        "pad_token_id": pad,
        "use_cache": True,
        # Ranks that have finished go on making passes, since each one gathers weights.
        "synced_gpus": backend.plan.shards_weights and backend.ranks.world_size > 1,
        "logits_processor": LogitsProcessorList(
            [_Noise(seeds, temperature, backend.ranks.device)] if seeds else []
        ),
    }
    with task.own_forward(backend.model):
        output = backend.infer(
            lambda model, inputs: model.generate(**inputs, **settings | options).tolist(),
            {"input_ids": ids, "attention_mask": mask},
        )
    start = 1 if task.config.is_encoder_decoder else width
    return [
        _text(task, request.prompt, row[start:], stop_ids)
        for request, row in zip(requests, output, strict=True)
    ]


def _batches(task: Task, requests: Sequence[Request], items: list[Item], budget: int) -> list[list[Item]]:
    kinds: dict[tuple[bool, int], list[Item]] = {}
    for item in items:
        prompt, seed = requests[item.position]
        kinds.setdefault((seed is None, _room(task, prompt)), []).append(item)
    return [batch for members in kinds.values() for batch in stack(members, budget)]


def generate(
    task: Task, backend: Backend, requests: Sequence[Request], budget: int, temperature: float = 0.0
) -> list[str]:
    """Shares the requests out, and returns all the texts on every rank. `budget` is that of training."""
    ranks, settings = backend.ranks, task.job.eval
    # Generating keeps keys and values alone: several times less for each token than training does.
    budget = budget * (3 if backend.plan.gradient_checkpointing else 12) // settings.num_beams
    items = [Item(at, len(request.prompt) + settings.max_new_tokens) for at, request in enumerate(requests)]
    shares = [_batches(task, requests, share, budget) for share in share_out(items, ranks.world_size)]
    texts: dict[int, str] = {}
    for batch in shares[ranks.rank]:
        positions = [item.position for item in batch]
        found = generate_batch(task, backend, [requests[at] for at in positions], temperature)
        texts |= zip(positions, found, strict=True)
    for _ in range(max(map(len, shares)) - len(shares[ranks.rank]) if backend.plan.shards_weights else 0):
        generate_batch(task, backend, [Request(task.blank_example().input_ids.tolist())], max_new_tokens=1)
    texts = {at: text for found in ranks.gather(texts) for at, text in found.items()}
    return [texts[at] for at in range(len(requests))]
