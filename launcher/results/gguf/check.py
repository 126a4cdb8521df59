"""Compares what `llama-server` does with a GGUF file against what training did.

The prompt, its token ids and the stop tokens must be the same. The log-probabilities are only measured, since
quantization is meant to change them a little.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch

from shardrun.launcher.results.gguf.cases import Case
from shardrun.launcher.results.gguf.server import LlamaServer
from shardrun.launcher.results.http_json import ServerError
from shardrun.trainer.data.shared_start import shared_length
from shardrun.trainer.data.tokenizer import Tokenizer
from shardrun.trainer.util.errors import UserError

_TOP_TOKENS = 20
_LEAST_PROBABILITY = 1e-9


class CheckError(UserError):
    """The server would not run the file as the model was trained."""

    def __init__(self, finding: str, remedy: str) -> None:
        super().__init__(
            f"The GGUF file failed its check, and was discarded: {finding}. {remedy}, or pass --no-check to "
            "keep the file as it is."
        )


@dataclass(frozen=True)
class Cost:
    """How far the file's predictions are from the trained model's, over the first tokens of the replies."""

    tokens: int
    same_top_token: int
    """The number of positions at which both models have the same most likely token."""
    mean_log_prob_error: float
    largest_log_prob_error: float
    """Both errors are in nats, and are measured on the GGUF file's most likely token."""
    kl_divergence: float
    """The mean KL(trained, file) over the file's 20 most likely tokens, with all other tokens in one bucket."""

    def __str__(self) -> str:
        return (
            f"the most likely token is the same at {self.same_top_token} of {self.tokens} positions; its "
            f"log-probability is off by {self.mean_log_prob_error:.2g} on average and "
            f"{self.largest_log_prob_error:.2g} at most; the KL divergence is {self.kl_divergence:.2g}"
        )


def _leading(ids: Sequence[int], token: int | None) -> int:
    return shared_length(ids, [token] * len(ids))


def _check_prompt(server: LlamaServer, case: Case, tokenizer: Tokenizer) -> None:
    try:
        text = server.render(case.chat.as_request()) if case.chat else case.text
    except ServerError as error:
        raise CheckError(
            f"llama-server cannot apply the chat template to {case.origin} ({str(error).rstrip('.')})",
            "Update llama.cpp, or train with model.chat_template=chatml",
        ) from None
    if (ids := server.tokenize(text)) == case.ids:
        return
    # The server strips BOS from the rendered prompt if its tokenizer adds one.
    bos, bos_id = tokenizer.hf.bos_token or "", tokenizer.hf.bos_token_id
    ours, theirs = _leading(case.ids, bos_id), _leading(ids, bos_id)
    if ours != theirs and case.ids[ours:] == ids[theirs:]:
        fault = "missing" if theirs < ours else "doubled" if ours else "added"
        raise CheckError(
            f"the BOS token is {fault}: for {case.origin} the server starts with {theirs} of {bos}, and training "
            f"with {ours}",
            "Use the converter and the programs of one llama.cpp release",
        )
    wanted, text = case.text.removeprefix(bos), text.removeprefix(bos)
    if text != wanted:
        start = max(0, shared_length(text, wanted) - 20)
        raise CheckError(
            f"the chat template gives another prompt for {case.origin}: the server writes "
            f"{text[start : start + 70]!r} where training had {wanted[start : start + 70]!r}",
            "Update llama.cpp, or train on rows and a model.chat_template that it writes alike",
        )
    at, names = shared_length(ids, case.ids), tokenizer.hf.convert_ids_to_tokens
    raise CheckError(
        f"the token ids differ for {case.origin}: from position {at} the server has {ids[at : at + 4]} "
        f"{names(ids[at : at + 4])}, and training {case.ids[at : at + 4]} {names(case.ids[at : at + 4])}",
        "Update llama.cpp, whose tokenizer differs from the model's",
    )


def _check_stops(server: LlamaServer, cases: Sequence[Case], tokenizer: Tokenizer) -> None:
    """Check that the server stops at each stop token, and at no other special token that occurs in a reply."""
    name = tokenizer.hf.convert_ids_to_tokens
    remedy = "Use the converter and the programs of one llama.cpp release"
    stops, prompt = name(list(tokenizer.stop_ids)), cases[0].ids
    if stops and (configured := server.ask("props").get("eos_token")) not in stops:
        raise CheckError(f"its stop token is {configured!r}, and training's is {' or '.join(stops)}", remedy)
    for token in tokenizer.stop_ids:
        if not server.stops_at(prompt, token):
            raise CheckError(f"the server writes on after the stop token {name(token)}", remedy)
    replies = (takewhile(lambda token: token not in tokenizer.stop_ids, case.reply) for case in cases)
    for token in sorted(
        {token for reply in replies for token in reply} & set(tokenizer.hf.added_tokens_decoder)
    ):
        if server.stops_at(prompt, token):
            raise CheckError(
                f"the server takes {name(token)} for a stop token, and training has it inside a reply",
                "Train with another token there",
            )


def check_agreement(server: LlamaServer, cases: Sequence[Case], tokenizer: Tokenizer) -> None:
    """Raise `CheckError`, with the cause, if a prompt, a token id or a stop token differs from training's."""
    for case in cases:
        _check_prompt(server, case, tokenizer)
    _check_stops(server, cases, tokenizer)


def _divergence(trained: Sequence[float], served: Sequence[float]) -> float:
    """Return the KL divergence of two partial distributions. One more entry holds the rest of each one's mass."""
    whole = ([max(p, _LEAST_PROBABILITY) for p in (*part, 1 - sum(part))] for part in (trained, served))
    return max(0.0, sum(p * math.log(p / q) for p, q in zip(*whole, strict=True)))


def measure_cost(
    server: LlamaServer, cases: Sequence[Case], trained: Sequence[torch.Tensor], tokenizer: Tokenizer
) -> Cost:
    """Compare the server's log-probabilities with `cases.trained_log_probs`, position by position."""
    plain_token = tokenizer.hf.encode("a", add_special_tokens=False)[-1]
    same, errors, divergences = 0, [], []
    for case, log_probs in zip(cases, trained, strict=True):
        for at, wanted in enumerate(log_probs):
            found = server.next_log_probs(case.ids + case.reply[:at], _TOP_TOKENS, plain_token)
            top = max(found, key=found.__getitem__)
            same += top == int(wanted.argmax())
            errors.append(abs(found[top] - float(wanted[top])))
            divergences.append(
                _divergence(wanted[list(found)].exp().tolist(), [*map(math.exp, found.values())])
            )
    return Cost(len(errors), same, sum(errors) / len(errors), max(errors), sum(divergences) / len(errors))
