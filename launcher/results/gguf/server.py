"""Runs a `llama-server` on loopback for the duration of the check."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardrun.launcher.results.gguf.llama_cpp import last_lines
from shardrun.launcher.results.http_json import ServerError, request_json
from shardrun.launcher.runs.generated_files import free_port
from shardrun.trainer.util.errors import UserError

_START_SECONDS = 1800
_POLL_SECONDS = 0.1
_FORCING_BIAS = 1000.0


def server_options(template_args: Mapping[str, Any]) -> list[str]:
    """Return the options that make `llama-server` render prompts as training did."""
    return ["--jinja", *(["--chat-template-kwargs", json.dumps(template_args)] if template_args else [])]


@dataclass(frozen=True)
class LlamaServer:
    """A running server. Each method is one request, and may raise `ServerError`."""

    url: str
    key: str

    def ask(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        return request_json(f"{self.url}/{route}", body, self.key)

    def render(self, request: dict[str, Any]) -> str:
        """Return the prompt that the server renders for the body of a chat request."""
        return self.ask("apply-template", request)["prompt"]

    def tokenize(self, text: str) -> list[int]:
        """Return the token ids that the model gets for a prompt, including any that the server adds."""
        return self.ask("tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"]

    def stops_at(self, prompt: Sequence[int], token: int) -> bool:
        """Return whether generation ends when the model is forced to write this token."""
        forced = {
            "prompt": list(prompt),
            "n_predict": 2,
            "temperature": 0,
            "logit_bias": [[token, _FORCING_BIAS]],
        }
        return self.ask("completion", forced)["stop_type"] == "eos"

    def next_log_probs(self, prompt: Sequence[int], count: int, plain_token: int) -> dict[int, float]:
        """Return the log-probabilities of the `count` most likely next tokens, by token id.

        The server reports none if the sampled token is only part of a character, so a bias forces it to write
        `plain_token`. The log-probabilities are taken before that bias.
        """
        body = {"prompt": list(prompt), "n_predict": 1, "temperature": 0, "n_probs": count}
        answer = self.ask("completion", body | {"logit_bias": [[plain_token, _FORCING_BIAS]]})
        return {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}


@contextmanager
def running_server(program: Path, file: Path, options: Sequence[str], context: int) -> Iterator[LlamaServer]:
    """Serve a GGUF file to this process alone, with room for `context` tokens. Raises `UserError` if it cannot."""
    port = free_port()
    server = LlamaServer(f"http://127.0.0.1:{port}", secrets.token_hex(16))
    command = [str(program), "--model", str(file), *options, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", str(context), "--parallel", "1", "--offline"]
    # The user's LLAMA_ variables, such as another template, would override the settings of the file under test.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # So that TERM, too, ends the server.
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment | {"LLAMA_API_KEY": server.key},
        )
        stack.callback(child.wait)
        stack.callback(child.kill)
        deadline = time.monotonic() + _START_SECONDS
        while child.poll() is None and time.monotonic() < deadline:
            with suppress(ServerError):
                server.ask("health")
                break
            time.sleep(_POLL_SECONDS)
        else:
            log.seek(0)
            raise UserError(
                "llama-server did not load the file. It may be older than the converter, or lack memory. "
                f"It said:\n{last_lines(log.read())}"
            )
        yield server
