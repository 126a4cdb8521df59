"""Ollama's Modelfile.

Before 0.30, Ollama does not run the Jinja template in a GGUF file. It guesses the nearest of its own, or sends the
bare question. So the Modelfile gets a Go template, made of the texts that the trained template writes around each
message. Later releases run the Jinja template instead if that has tools or thinking.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from shardrun.trainer.data.chat.template import template_source
from shardrun.trainer.data.readers.rows import RowError
from shardrun.trainer.data.scored_chats import ScoredChat
from shardrun.trainer.data.tokenizer import Tokenizer

_SYSTEM, _MESSAGE = "Zq7system", "Zq7message"
_PLAIN_TEMPLATE = "{{ .Prompt }}"


@dataclass(frozen=True)
class Frame:
    """What a chat template writes around the messages of a chat that the user starts and ends."""

    before_system: str
    after_system: str
    without_system: str
    """All that comes before the first message, if there is no system prompt."""
    after_question: str
    after_reply: str
    after_last: str

    def prompt(self, system: str | None, messages: Sequence[str]) -> str:
        """Return the prompt that `go_template` would render for these messages."""
        head = self.before_system + system + self.after_system if system else self.without_system
        tails = [(self.after_question, self.after_reply)[at % 2] for at in range(len(messages) - 1)]
        return head + "".join(map(str.__add__, messages, [*tails, self.after_last]))

    def go_template(self) -> str:
        return (
            f"{{{{ if .System }}}}{_go_text(self.before_system)}{{{{ .System }}}}{_go_text(self.after_system)}"
            f"{{{{ else }}}}{_go_text(self.without_system)}{{{{ end }}}}\n"
            '{{- range $i, $_ := .Messages }}{{ if ne .Role "system" }}{{ .Content }}\n'
            "{{- $last := eq (len (slice $.Messages $i)) 1 }}\n"
            f'{{{{- if eq .Role "assistant" }}}}{{{{ if not $last }}}}{_go_text(self.after_reply)}{{{{ end }}}}\n'
            f"{{{{- else if $last }}}}{_go_text(self.after_last)}\n"
            f"{{{{- else }}}}{_go_text(self.after_question)}{{{{ end }}}}\n"
            "{{- end }}{{ end }}"
        )


def _go_text(text: str) -> str:
    """Return a Go template action that writes the text literally, even if it has quotes or braces."""
    escaped = "".join(
        f"\\U{ord(c):08x}"
        if c == '"' or not (c.isprintable() or c == "\n")
        else json.dumps(c, ensure_ascii=False)[1:-1]
        for c in text
    )
    return f'{{{{ "{escaped}" }}}}' if text else ""


def _prompt(tokenizer: Tokenizer, system: str | None, messages: Sequence[str], without: str) -> str:
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(messages)]
    if system:
        turns.insert(0, {"role": "system", "content": system})
    return ScoredChat(turns, [], {}).prompt(tokenizer).removeprefix(without)


def find_frame(tokenizer: Tokenizer, added_bos: str, default_system: str | None) -> Frame | None:
    """Infer the frame from two rendered chats and verify it on others. Returns None if no frame fits.

    None fits a template that moves the system prompt. `added_bos` is the BOS that Ollama adds itself, or empty.
    """
    try:
        marked = re.split(f"{_SYSTEM}|{_MESSAGE}", _prompt(tokenizer, _SYSTEM, [_MESSAGE] * 3, added_bos))
        bare = _prompt(tokenizer, default_system, [_MESSAGE], added_bos).partition(_MESSAGE)[0]
        if len(marked) != 5:
            return None
        frame = Frame(marked[0], marked[1], bare, *marked[2:])
        fits = all(
            frame.prompt(system, chat) == _prompt(tokenizer, system or default_system, chat, added_bos)
            for system in (None, "Be brief.")
            for chat in (["One"], ["One", "Two", "Three", "Four", "Five"])
        )
    except RowError:
        return None
    return frame if fits else None


def _can_quote(text: str) -> bool:
    """Return whether the text can stand between triple quotes in a Modelfile, which has no escapes."""
    return '"""' not in text and not text.endswith('"') and text.replace("\n", "").isprintable()


def _ollama_prefers_jinja(tokenizer: Tokenizer) -> bool:
    return bool(re.search("tools|tool_call|think", template_source(tokenizer.hf)))


def modelfile(
    file_name: str, tokenizer: Tokenizer, system: str | None, adds_bos: bool, uses_tools: bool
) -> tuple[str, list[str]]:
    """Return the Modelfile's text, and a warning for each way in which Ollama would depart from training."""
    lines, warnings = [f"FROM ./{file_name}"], []
    if tokenizer.template is None:
        lines.append(f'TEMPLATE """{_PLAIN_TEMPLATE}"""')
    elif frame := find_frame(tokenizer, tokenizer.hf.bos_token if adds_bos else "", system):
        # The Go template writes `system` by default, even one that SYSTEM cannot quote.
        lines.append(f'TEMPLATE """{frame.go_template()}"""')
    else:
        warnings.append(
            "The chat template cannot be put into Ollama's form, so before 0.30 Ollama will guess one. Use a later "
            "release, and compare with `shardrun eval RUN --server`."
        )
    if system and _can_quote(system):
        lines.append(f'SYSTEM """{system}"""')
    elif system and _ollama_prefers_jinja(tokenizer):
        warnings.append("A Modelfile cannot quote this system prompt. Send it to Ollama with each chat.")
    if uses_tools:
        warnings.append("The Modelfile's template has no tools. For tool calls, use Ollama 0.30 or later.")
    stops = tokenizer.hf.convert_ids_to_tokens(list(tokenizer.stop_ids))
    lines += [f'PARAMETER stop """{token}"""' for token in stops if _can_quote(token)]
    # Ollama's default penalty changes even a greedy answer.
    return "\n".join([*lines, "PARAMETER repeat_penalty 1", ""]), warnings
