"""`shardrun eval --server`: scoring what an OpenAI-compatible server answers, with the job's hooks."""

import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from shardrun.launcher.results.http_json import ServerError, request_json
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.chat.call_format import MalformedCall, call_format, write_calls
from shardrun.trainer.data.chat.findings import Findings
from shardrun.trainer.data.chat.tools import read_calls
from shardrun.trainer.data.examples import Split, examples_by_row
from shardrun.trainer.data.readers.rows import RowError, listing
from shardrun.trainer.data.scored_chats import ScoredChat
from shardrun.trainer.evaluation.hooks import Hooks
from shardrun.trainer.evaluation.predictor import TextGenerator
from shardrun.trainer.generation.batches import GenerationRequest
from shardrun.trainer.resolving.spec import model_spec
from shardrun.trainer.run.files import to_json
from shardrun.trainer.run.progress import activity, report
from shardrun.trainer.tasks import load_task
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.text_table import visible

KEY_VARIABLE = "SHARDRUN_SERVER_KEY"
_AT_ONCE = 4
_ROWS_PER_ROUND = 32


def _warn(text: str) -> None:
    print(f"warning: {visible(text)}", file=sys.stderr)


class Server:
    """One model on an OpenAI-compatible server. Creating it checks that the server answers."""

    def __init__(self, url: str, model: str | None) -> None:
        if not re.match(r"https?://[^/]", url):
            raise UserError(f"--server: {url} is not a URL. Write it as http://localhost:8000/v1.")
        url = url.rstrip("/")
        self.url = f"{url}/v1" if url.count("/") == 2 else url
        try:
            listed = self.ask("models").get("data") or ()
        except ServerError as error:
            if error.status != 404 or model is None:  # Not every server lists its models.
                raise UserError(f"{error} Check --server, and that the server runs.") from None
            listed = ()
        names = [str(each.get("id")) for each in listed if isinstance(each, dict)]
        # vLLM lists an adapter beside its base model, and llama.cpp answers to any name.
        if model is None and len(names) != 1:
            raise UserError(f"{self.url} serves {listing(names)}. Name the one to score with --server-model.")
        self.model = model or names[0]

    def ask(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            return request_json(f"{self.url}/{route}", body, os.environ.get(KEY_VARIABLE))
        except ServerError as error:
            if error.status in (401, 403):
                raise UserError(f"{error} Set {KEY_VARIABLE} to the server's API key.") from None
            raise


class _ServerWriter:
    """A `predictor.Generate` that asks a server, and records where the server differs from training."""

    def __init__(self, server: Server, predictor: TextGenerator) -> None:
        self._server, self._job, self._tokenizer = server, predictor.job, predictor.spec.tokenizer
        self._lengths: list[tuple[int, int]] = []
        """Each prompt's number of tokens in the server, and in training."""
        self._unparsed: list[str] = []

    def __call__(self, requests: Sequence[GenerationRequest], temperature: float) -> list[str]:
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            answers = list(pool.map(self._ask, [self._body(request, temperature) for request in requests]))
        finally:
            pool.shutdown(cancel_futures=True)
        try:
            return [self._text(request, answer) for request, answer in zip(requests, answers, strict=True)]
        except (LookupError, TypeError, AttributeError, RowError):
            raise UserError(
                f"{self._server.url} does not answer as OpenAI's API does. Check --server."
            ) from None

    def _body(self, request: GenerationRequest, temperature: float) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self._server.model, "max_tokens": self._job.eval.max_new_tokens}
        if request.seed is None:
            body["temperature"] = 0
        else:
            body |= {"temperature": temperature, "seed": request.seed % 2**31}
        if request.chat is None:
            leading = len(self._tokenizer.leading_ids)  # The server adds BOS itself.
            text = self._tokenizer.hf.decode(request.prompt[leading:], clean_up_tokenization_spaces=False)
            return body | {"prompt": text}
        return body | request.chat.with_call_ids().as_request()

    def _ask(self, body: dict[str, Any]) -> dict[str, Any]:
        return self._server.ask("chat/completions" if "messages" in body else "completions", body)

    def _text(self, request: GenerationRequest, answer: dict[str, Any]) -> str:
        if isinstance(counted := (answer.get("usage") or {}).get("prompt_tokens"), int):
            ids = request.chat.with_call_ids().prompt_ids(self._tokenizer) if request.chat else request.prompt
            self._lengths.append((counted, len(ids)))
        choice = answer["choices"][0]
        return self._reply(request.chat, choice["message"]) if request.chat else str(choice["text"])

    def _reply(self, chat: ScoredChat, message: dict[str, Any]) -> str:
        """Return the reply as the model wrote it. Tool calls that the server parsed are rendered back into text."""
        template, text = chat.template(self._tokenizer), str(message.get("content") or "")
        if message.get("tool_calls"):
            return write_calls(template, read_calls(message["tool_calls"], Findings()), text)
        with suppress(MalformedCall):
            if chat.tools and (form := call_format(template)) and form.parse(text):
                self._unparsed.append(text)
        return text

    def warn_of_differences(self) -> None:
        if other := [pair for pair in self._lengths if pair[0] != pair[1]]:
            _warn(
                f"The server counts other tokens than training did in {len(other):,} of {len(self._lengths):,} "
                f"prompts (first: {other[0][0]:,}, not {other[0][1]:,}). It has another chat template, other "
                "template arguments, or adds a BOS token. The model's card has the command that matches."
            )
        if self._unparsed:
            _warn(
                f"The server returned {len(self._unparsed):,} well-formed tool calls as text. They are scored as "
                "calls, but a client would not see them. Start the server with the tool parser that the card names."
            )


def score_server(server: Server, job: Job, split: Split, predictions: Path) -> dict[str, float]:
    """Score the server's answers to the split's rows, and write them to `predictions`."""
    predictor = load_task(job).predictor(job, model_spec(job))
    assert isinstance(predictor, TextGenerator)
    predictor.check_lengths(split, _warn)
    writer, hooks, count = _ServerWriter(server, predictor), Hooks(job, _warn), 0
    rows = examples_by_row(split)
    with activity("Asking the server"), predictions.open("w", encoding="utf-8", errors="replace") as file:
        while some := list(islice(rows, _ROWS_PER_ROUND)):
            report(f"{some[0][0]:,} of {len(split):,} examples")
            for scored in predictor.predict_rows(split, some, writer):
                hooks.add(scored)
                print(to_json({key: value for key, value in scored.items() if key != "row"}), file=file)
                count += 1
    if not count:
        raise UserError(
            "These rows are plain text, with no reply to ask a server for. Give --data chats or prompts."
        )
    writer.warn_of_differences()
    return hooks.scores() | {"examples": count}
