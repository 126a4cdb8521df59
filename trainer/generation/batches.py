"""Batched generation that works on every backend, and whose result does not depend on the batching."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from transformers import LogitsProcessor, LogitsProcessorList

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.batching.balancing import GroupCost, balance_across_ranks, bucket_by_length
from shardrun.trainer.config.job import Eval
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.data.scored_chats import ScoredChat
from shardrun.trainer.model.build import BuiltModel
from shardrun.trainer.model.forward.rope_lengths import fresh_frequencies, switch_length
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.planning.search import has_room
from shardrun.trainer.run.progress import counted


class GenerationRequest(NamedTuple):
    """One text to generate."""

    prompt: Sequence[int]
    seed: int | None = None
    """Seeds this request's own stream of random numbers. None means greedy or beam search."""
    chat: ScoredChat | None = None
    """The messages that the prompt was rendered from, for a server that renders them itself."""


class _Prompts(NamedTuple):
    input_ids: torch.Tensor
    attention_mask: torch.Tensor


class _GumbelNoise(LogitsProcessor):
    """Turns greedy search into sampling: the largest logit after Gumbel noise is a sample from the softmax.

    Each row has a generator of its own, so its text does not depend on the rest of the batch.
    """

    def __init__(self, seeds: Sequence[int], temperature: float, device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._temperature = temperature

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        draws = [
            torch.rand(scores.shape[1], generator=each, device=scores.device) for each in self._generators
        ]
        return scores / self._temperature - torch.stack(draws).log().neg().log()


def _max_new_tokens(spec: ModelSpec, wanted: int, prompt: Sequence[int]) -> int:
    """How many of the `wanted` new tokens fit within a model's position embeddings. RoPE sets no limit."""
    config = spec.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or getattr(config, "rope_parameters", None):
        return wanted
    return max(1, min(wanted, positions - (1 if spec.config.is_encoder_decoder else len(prompt))))


def _text(spec: ModelSpec, prompt: Sequence[int], new: list[int], stop_ids: list[int]) -> str:
    end = next((at for at, token in enumerate(new) if token in stop_ids), len(new))
    if spec.config.is_encoder_decoder:
        return spec.tokenizer.hf.decode(new[:end], skip_special_tokens=True).strip()
    # Alone, a first token would lose its leading space under some tokenizers, and code its indentation.
    decode = partial(spec.tokenizer.hf.decode, clean_up_tokenization_spaces=False)
    before, whole = decode(list(prompt[-4:])), decode([*prompt[-4:], *new[:end]])
    return whole[len(before) :] if whole.startswith(before) else decode(new[:end])


class _Streamer:
    """Passes on each new piece of one request's text. `generate` calls `put` with the prompt, then with each token."""

    def __init__(self, decode: Callable[[list[int]], str], write: Callable[[str], None]) -> None:
        self._decode, self._write = decode, write
        self._tokens: list[int] | None = None
        self._written = 0

    def put(self, tokens: torch.Tensor) -> None:
        self._tokens = [] if self._tokens is None else self._tokens + tokens.flatten().tolist()
        # A token may end inside a character, which the next one completes.
        self._pass_on(self._decode(self._tokens).rstrip("\ufffd"))

    def end(self) -> None:
        self._pass_on(self._decode(self._tokens or []))

    def _pass_on(self, text: str) -> None:
        if piece := text[self._written :]:
            self._written = len(text)
            self._write(piece)


def generate_batch(
    built: BuiltModel[Backend],
    settings: Eval,
    requests: Sequence[GenerationRequest],
    temperature: float = 0.0,
    stream: Callable[[str], None] | None = None,
) -> list[str]:
    """Generates on this rank. Either all the requests have seeds, or none has.

    For a single request without beams, `stream` is called with each piece of the text as it comes.
    """
    backend, forward = built.backend, built.forward
    spec, width = forward.spec, max(len(request.prompt) for request in requests)
    ids = torch.full((len(requests), width), spec.tokenizer.pad_id)
    mask = torch.zeros_like(ids)
    for row, (prompt, *_) in enumerate(requests):
        place = slice(len(prompt)) if spec.config.is_encoder_decoder else slice(width - len(prompt), width)
        ids[row, place], mask[row, place] = torch.tensor(prompt), 1
    seeds = [request.seed for request in requests if request.seed is not None]
    stop_ids = spec.stop_ids(backend.model)
    options = {
        **spec.tokenizer.generation_options,
        "do_sample": False,
        "num_beams": 1 if seeds else settings.num_beams,
        "max_new_tokens": min(
            _max_new_tokens(spec, settings.max_new_tokens, request.prompt) for request in requests
        ),
        "eos_token_id": stop_ids or None,
        "pad_token_id": spec.tokenizer.pad_id,
        "use_cache": True,
        # Ranks that have finished must keep running forward passes, since a pass may be a collective.
        "synced_gpus": backend.shards_weights and backend.ranks.world_size > 1,
        "logits_processor": LogitsProcessorList(
            [_GumbelNoise(seeds, temperature, backend.ranks.device)] if seeds else []
        ),
    }
    if stream:
        options["streamer"] = _Streamer(partial(_text, spec, requests[0].prompt, stop_ids=stop_ids), stream)
    with forward.generating(backend.model), fresh_frequencies(backend.model):
        output = backend.infer(
            lambda model, inputs: model.generate(**inputs._asdict(), **options).tolist(),
            _Prompts(ids, mask),
        )
    start = 1 if spec.config.is_encoder_decoder else width
    return [
        _text(spec, request.prompt, row[start:], stop_ids)
        for request, row in zip(requests, output, strict=True)
    ]


def _whole_model_fits(backend: Backend, plan: Plan) -> bool:
    """Whether a device has room for all the sharded weights, on top of the peak that the plan predicts."""
    memory, more = plan.memory, backend.gathered_bytes()
    changes = {"peak": memory.peak + more}
    if backend.ranks.device.type != "cuda":  # The device's memory is the host's.
        changes["peak"] += memory.save_copy // plan.processes_per_node
        changes["host"] = memory.host + more * plan.processes_per_node
    return has_room(memory.model_copy(update=changes))


def generate(
    built: BuiltModel[Backend],
    plan: Plan,
    settings: Eval,
    requests: Sequence[GenerationRequest],
    temperature: float = 0.0,
) -> list[str]:
    """Balances the requests across the ranks, and returns all the texts on every rank. A collective.

    Sharded weights are gathered once if they fit, and otherwise again for each token.
    """
    ranks, forward = built.backend.ranks, built.forward
    # Generation keeps only the KV cache, which is several times smaller per token than training's activations.
    usual = plan.micro_batch_tokens * (3 if plan.gradient_checkpointing else 12)
    budget = min(usual, plan.generation_tokens or usual) // settings.num_beams
    switch = switch_length(forward.spec.config)

    def batches(costs: list[GroupCost]) -> list[list[GroupCost]]:
        kinds: dict[tuple[bool, int, int], list[GroupCost]] = {}
        for cost in costs:
            prompt, seed, _ = requests[cost.position]
            new = _max_new_tokens(forward.spec, settings.max_new_tokens, prompt)
            # Past that length the batch's longest prompt sets the RoPE frequencies, so all must be equally long.
            length = len(prompt) if switch and len(prompt) + new >= switch else 0
            kinds.setdefault((seed is None, new, length), []).append(cost)
        return [batch for members in kinds.values() for batch in bucket_by_length(members, budget)]

    costs = [
        GroupCost(at, len(request.prompt) + settings.max_new_tokens) for at, request in enumerate(requests)
    ]
    shares = [batches(share) for share in balance_across_ranks(costs, ranks.world_size)]
    texts: dict[int, str] = {}
    with built.backend.keeping_gathered() if _whole_model_fits(built.backend, plan) else nullcontext():
        for batch in counted(shares[ranks.rank], len(shares[ranks.rank]), "batches generated"):
            positions = [cost.position for cost in batch]
            found = generate_batch(built, settings, [requests[at] for at in positions], temperature)
            texts |= zip(positions, found, strict=True)
        if plan.shards_weights:  # Every rank must join each forward pass.
            dummy = GenerationRequest(forward.dummy_example().input_ids.tolist())
            for _ in range(max(map(len, shares)) - len(shares[ranks.rank])):
                generate_batch(built, settings.model_copy(update={"max_new_tokens": 1}), [dummy])
    texts = {at: text for found in ranks.all_gather(texts) for at, text in found.items()}
    return [texts[at] for at in range(len(requests))]
