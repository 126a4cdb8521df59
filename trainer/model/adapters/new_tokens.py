"""Decides which embedding rows a new adapter trains. Servers refuse such an adapter, so it trains as few as it can.

It trains the rows of added tokens, and those of chat-template tokens that the model has not learned. A model that was
tuned for chat has learned its own template's tokens. Some base models ship a template too, so their embeddings are
inspected.
"""

from collections.abc import Sequence

import torch
from safetensors import safe_open

from shardrun.trainer.model.loading.stored_weights import DTYPES, stored_tensors
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.run.files import read_json

# A row that training never told apart is nearly zero, or nearly another unused row, by this share of a usual norm.
_NEARLY = 0.05
_ROWS_READ = 1024


def _was_tuned_for_chat(spec: ModelSpec) -> bool:
    """Whether the model already stops at the token that ends a turn."""
    tokenizer = spec.tokenizer
    own = read_json(spec.files.folder / "generation_config.json").get("eos_token_id")
    stops = {tokenizer.hf.eos_token_id, *(own if isinstance(own, list) else [own])}
    end = tokenizer.template and tokenizer.template.end_of_turn
    return bool(end) and tokenizer.hf.convert_tokens_to_ids(end) in stops


def _untrained(spec: ModelSpec, tokens: Sequence[int]) -> set[int]:
    """Returns the tokens whose input or output embedding looks untrained. Before the download, it finds none."""
    rows, found = spec.config.get_text_config().vocab_size, set[int]()
    spare = [token for token in spec.tokenizer.hf.added_tokens_decoder if token < rows][:_ROWS_READ]
    others = sorted({*tokens, *spare, *range(len(spec.tokenizer.hf), rows)[:_ROWS_READ]})
    for tensor in stored_tensors(spec.files.folder).values():
        if len(tensor.shape) != 2 or tensor.shape[0] != rows or tensor.dtype not in DTYPES:
            continue
        with safe_open(tensor.file, "pt") as file:
            matrix = file.get_slice(tensor.name)
            usual = matrix[rows // 4 : min(rows, rows // 4 + _ROWS_READ)].float().norm(dim=1).median()
            compared = torch.cat([matrix[at : at + 1] for at in others]).float()
        for token in tokens:
            own = compared[others.index(token)]
            distances = (compared - own).norm(dim=1)
            distances[others.index(token)] = own.norm()
            if distances.min() < _NEARLY * usual:
                found.add(token)
    return found


def tokens_to_train(spec: ModelSpec) -> tuple[int, ...]:
    """Returns the ids of the tokens whose embeddings are trained with a new adapter."""
    tokenizer = spec.tokenizer
    own = [token for token in tokenizer.trained_token_ids if token in tokenizer.own_special_ids]
    if not spec.rules.skips_known_tokens or not own:
        return tokenizer.trained_token_ids
    known = set(own) - (set() if _was_tuned_for_chat(spec) else _untrained(spec, own))
    return tuple(token for token in tokenizer.trained_token_ids if token not in known)
