"""Picks a few rows for the check of a GGUF file, and computes the trained model's log-probabilities on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import torch

from shardrun.trainer.config.job import Job
from shardrun.trainer.data.chat.clock import DATE_ARGUMENT
from shardrun.trainer.data.examples import Split, examples_by_row
from shardrun.trainer.data.prepare.splits import prepare_data, prepare_split
from shardrun.trainer.data.scored_chats import ScoredChat
from shardrun.trainer.data.tokenizer import Tokenizer
from shardrun.trainer.export.check import why_no_room
from shardrun.trainer.model.loading.host import own_attention
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.resolving.spec import row_encoder
from shardrun.trainer.run.ownership import print_note
from shardrun.trainer.util.errors import UserError

_ROWS = 5
_REPLY_TOKENS = 24
_TEXT_TOKENS = 64
_SMALL_SPLIT = 1000
_QUESTION, _ANSWER = "What is the capital of France?", "The capital of France is Paris."


@dataclass(frozen=True)
class Case:
    """A prompt as it was rendered in training, and the first tokens of its reply."""

    origin: str
    chat: ScoredChat | None
    """The messages before the reply. None for a row that is no chat."""
    text: str
    ids: list[int]
    reply: list[int]


def _chat_case(origin: str, chat: ScoredChat, reply: Sequence[int], tokenizer: Tokenizer) -> Case:
    chat = chat.with_call_ids()
    if chat.template(tokenizer).today:  # The server gives the template its own clock.
        chat = replace(chat, template_args={**chat.template_args, DATE_ARGUMENT: date.today().isoformat()})
    # The server reads a special token that is spelled out in a message as that token, so the check does too.
    text = chat.prompt(tokenizer)
    return Case(origin, chat, text, tokenizer.ids(text), list(reply[:_REPLY_TOKENS]))


def _text_case(origin: str, text: str, reply: Sequence[int], tokenizer: Tokenizer) -> Case:
    ids = [*tokenizer.leading_ids, *tokenizer.hf.encode(text, add_special_tokens=False, verbose=False)]
    return Case(origin, None, text, ids, list(reply[:_REPLY_TOKENS]))


def _case(split: Split, row: list[int], tokenizer: Tokenizer) -> Case:
    index = next((index for index in row if "chat" in split.details(index)), row[0])
    details, ids = split.details(index), split[index].input_ids.tolist()
    start = details.get("prompt_length") or max(
        min(len(ids) // 2, _TEXT_TOKENS), len(tokenizer.leading_ids) + 1
    )
    if chat := ScoredChat.of(details):
        return _chat_case(split.origin(index), chat.before(-1), ids[start:], tokenizer)
    text = tokenizer.hf.decode(ids[len(tokenizer.leading_ids) : start], clean_up_tokenization_spaces=False)
    return _text_case(split.origin(index), text, ids[start:], tokenizer)


def _rows(job: Job, spec: ModelSpec) -> Split | None:
    """Return the held-out rows, or some training rows if there are none. Returns None if the data cannot be read."""
    try:
        encoder = row_encoder(job, spec)
        data = prepare_data(job, encoder)
        if split := data.eval or data.test:
            return split
        print_note("note: The run held no rows out, so the check uses training rows.")
        if len(data.train) <= _SMALL_SPLIT:
            return prepare_split(job, encoder, job.data.train)
        few = job.updated({"data.eval_size": _ROWS, "data.max_samples": _SMALL_SPLIT})
        return prepare_data(few, row_encoder(few, spec)).eval
    except UserError as error:
        print_note(f"note: The check uses a stock question, as the run's rows cannot be read: {error}")
        return None


def choose_cases(job: Job, spec: ModelSpec) -> list[Case]:
    """Pick a few evenly spaced rows. If the model has a chat template, at least one case is a chat."""
    tokenizer, cases = spec.tokenizer, []
    if split := _rows(job, spec):
        rows = list(examples_by_row(split))
        cases = [
            _case(split, rows[at], tokenizer) for at in sorted({n * len(rows) // _ROWS for n in range(_ROWS)})
        ]
    reply = tokenizer.hf.encode(_ANSWER, add_special_tokens=False)
    if tokenizer.template and not any(case.chat for case in cases):
        system = [{"role": "system", "content": job.data.system}] if job.data.system else []
        chat = ScoredChat([*system, {"role": "user", "content": _QUESTION}], [], {})
        # Rows that the template has already rendered would be given a second BOS as plain text.
        cases = [
            case for case in cases if tokenizer.template.end_of_turn not in tokenizer.hf.tokenize(case.text)
        ]
        cases.append(_chat_case("a stock question", chat, reply, tokenizer))
    return cases or [_text_case("a stock question", _QUESTION, reply, tokenizer)]


def trained_log_probs(
    merged: Path, job: Job, spec: ModelSpec, cases: Sequence[Case]
) -> list[torch.Tensor] | None:
    """Return the merged model's log-probabilities at each reply position: a (tokens, vocabulary) tensor per case.

    Returns None, after saying why, if the model cannot be run on this machine's CPU.
    """
    import transformers

    model: Any = getattr(transformers, spec.auto_class).from_pretrained(
        merged,
        attn_implementation=own_attention(spec, "sdpa"),
        trust_remote_code=spec.settings.trust_remote_code,
    )
    if (obstacle := why_no_room(model, model.dtype, job)) is None:
        # Rounding to 16 bits would count as the quantization's cost.
        model = model if why_no_room(model, torch.float32, job) else model.float()
        try:
            with torch.no_grad():
                return [
                    model(torch.tensor([case.ids + case.reply]), logits_to_keep=len(case.reply) + 1)
                    .logits[0, -len(case.reply) - 1 : -1]
                    .float()
                    .log_softmax(-1)
                    for case in cases
                ]
        except Exception as error:  # A model's own kernels may need a GPU.
            obstacle = f"the trained model does not run on a CPU ({' '.join(str(error).split())[:200]})"
    print_note(f"note: The log-probabilities are not compared: {obstacle}.")
    return None
