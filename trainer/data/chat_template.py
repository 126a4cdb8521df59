"""Finding each reply in what a chat template writes, without markers and for any template.

A reply is what the template writes after the generation prompt, up to its end-of-turn token. What a template
can and cannot write is learned by rendering small chats whose texts are easy to find again.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.data.messages import Message
from shardrun.trainer.data.rows import RowError

_ADVICE = "Set model.chat_template=chatml to use the built-in template"
_MARK, _THOUGHT = "Zq7mark", "Zq7thought"
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": _MARK}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key"}},
    "required": [],
}
_TOOL = {"type": "function", "function": {"name": "probe", "description": _MARK, "parameters": _PARAMETERS}}
_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"key": "Zq7argument"}}}

Tools = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Turn:
    """A reply in the context that it is generated in: `text[start:end]`, with its end-of-turn token."""

    text: str
    start: int
    end: int


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _thinking(reasoning: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n"


def reasoning_of(message: Message) -> str:
    before, closed, _ = message["content"].partition("</think>")
    return (message.get("reasoning_content") or (before.replace("<think>", "") if closed else "")).strip()


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        self._special = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()
        ]
        try:
            bare, prompt = self.render([_QUESTION]), self.render([_QUESTION], prompt=True)
            head, found, self._tail = self.render([_QUESTION, _ANSWER]).rpartition(_MARK)
        except RowError as error:
            raise UserError(f"model.chat_template cannot write a question and its answer: {error}.") from None
        if not found:
            raise UserError(f"The chat template does not write the assistant's replies. {_ADVICE}.")
        # A template that has no generation prompt still has a role header, which is not part of a reply.
        header = head[len(prompt) :].rstrip(" ") if bare == prompt and head.startswith(prompt) else ""
        self._header = header if header.strip() else ""
        places = [
            (self._tail.find(token), -len(token), token) for token in self._special if token in self._tail
        ]
        self.end_of_turn: str | None = min(places)[2] if places else None
        closing = self._tail.partition(self.end_of_turn)[:2] if self.end_of_turn else [self._tail.rstrip()]
        self.closing = "".join(closing)
        # Some templates close the reply's text with one token, and then every turn with EOS.
        longer = self.closing + (tokenizer.eos_token or "")
        if (
            self.end_of_turn
            and tokenizer.eos_token
            and _MARK + longer in self._try([_QUESTION, _ANSWER, _QUESTION])
        ):
            self.end_of_turn, self.closing = tokenizer.eos_token, longer

    def render(self, messages: Sequence[Message], tools: Tools = (), prompt: bool = False) -> str:
        arguments = {**self._arguments, "tokenize": False, "add_generation_prompt": prompt}
        if tools:
            arguments["tools"] = list(tools)
        try:
            return self._tokenizer.apply_chat_template(list(messages), **arguments)
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise RowError(f"the chat template refuses it ({str(error)[:200]}). {_ADVICE}") from None

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        return self.render(messages, tools, prompt=True) + self._header

    def _try(self, messages: Sequence[Message], tools: Tools = (), prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt)
        except RowError:
            return ""

    @cached_property
    def writes_system(self) -> bool:
        return _MARK in self._try([{"role": "system", "content": _MARK}, _QUESTION], prompt=True)

    @cached_property
    def _writes_tools(self) -> bool:
        system = [{"role": "system", "content": "Hello"}] * self.writes_system
        return _MARK in self._try([*system, _QUESTION], [_TOOL], prompt=True)

    @cached_property
    def _call_style(self) -> tuple[bool, bool] | None:
        """Whether calls need their arguments as text, and whether they need ids. None: they are not written."""
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        for style in ((False, False), (False, True), (True, False), (True, True)):
            chat = _styled([_QUESTION, call, {"role": "tool", "content": _THOUGHT}], *style)
            text = self._try(chat, [_TOOL], prompt=True)
            if "Zq7argument" in text and _THOUGHT in text and "{'key': " not in text:
                return style
        return None

    @cached_property
    def _with_reasoning_field(self) -> str:
        return self._try([_QUESTION, {**_ANSWER, "reasoning_content": _THOUGHT, "thinking": _THOUGHT}])

    @cached_property
    def _needs_reasoning_field(self) -> bool:
        """Whether `<think>` in a reply's text would be doubled, dropped, or not in the template's own form."""
        inline = self._try([_QUESTION, {**_ANSWER, "content": _thinking(_THOUGHT) + _MARK}])
        fits = _THOUGHT in inline and inline.count("</think>") == self._with_reasoning_field.count("</think>")
        return _THOUGHT in self._with_reasoning_field and not fits

    def adapted(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """The chat in the form that this template reads, so that it drops nothing without a word."""
        uses_tools = any("tool_calls" in message or message["role"] == "tool" for message in messages)
        has_calls = any("tool_calls" in message for message in messages)
        if (tools and not self._writes_tools) or (has_calls and self._call_style is None):
            raise RowError(
                f"the row has tools or tool calls, which the model's chat template ignores. {_ADVICE}"
            )
        chat = _styled(messages, *self._call_style) if uses_tools and self._call_style else list(messages)
        chat = [
            self._with_reasoning(message) if message["role"] == "assistant" else message for message in chat
        ]
        if len(chat) > 1 and chat[0]["role"] == "system" and not self.writes_system:
            chat[:2] = [{**chat[1], "content": f"{chat[0]['content']}\n\n{chat[1]['content']}"}]
        return chat

    def _with_reasoning(self, message: Message) -> Message:
        reasoning = reasoning_of(message)
        if not reasoning:
            return message
        if "reasoning_content" not in message:
            if not self._needs_reasoning_field:
                return message
            answer = message["content"].partition("</think>")[2].lstrip()
            message = {**message, "reasoning_content": reasoning, "content": answer}
        if _THOUGHT in self._with_reasoning_field:
            return {**message, "thinking": message["reasoning_content"]}
        rest = {key: value for key, value in message.items() if key != "reasoning_content"}
        return {**rest, "content": _thinking(reasoning) + message["content"]}

    def turn(self, messages: Sequence[Message], tools: Tools) -> tuple[Turn, str]:
        """The last message as a reply to the others, and the chat as the template writes it."""
        prompt, written = self.prompt(messages[:-1], tools), self.render(messages, tools)
        text, start = written, len(prompt)
        if not written.startswith(prompt):
            text, start = self._realigned(messages, tools, prompt, written)
        reasoning = reasoning_of(messages[-1])
        if reasoning and reasoning.splitlines()[0].strip() not in text[start:]:
            # The template strips reasoning even from the last reply, yet the model has to generate it.
            if prompt.rstrip().endswith("</think>"):
                raise RowError(
                    f"the row has reasoning, which the chat template turns off or drops. {_ADVICE}"
                )
            opened = prompt.rstrip().endswith("<think>")
            thought = _thinking(reasoning).removeprefix("<think>\n" if opened else "")
            text, start = prompt + thought + text[start:].lstrip(), len(prompt)
        if self._tail and text.endswith(self._tail):
            end = len(text) - len(self._tail) + len(self.closing)
        else:
            end = len(text.rstrip()) if self._tail else len(text)
        if end <= start:
            raise RowError(f"the chat template does not write message {len(messages)}. {_ADVICE}")
        return Turn(text, start, end), written

    def _realigned(
        self, messages: Sequence[Message], tools: Tools, prompt: str, written: str
    ) -> tuple[str, int]:
        """For a template that writes a chat's earlier part differently once the reply is there."""
        marked = self.render([*messages[:-1], _ANSWER], tools)
        head = marked[: min(marked.rfind(_MARK), _shared_length(marked, written))]
        shared = _shared_length(prompt, written)
        history = self._try(messages[:-1], tools).removesuffix(self._tokenizer.eos_token or "").rstrip()
        if history and prompt.startswith(history) and shared >= len(history):
            # Only the generation prompt's end differs, as when it opens reasoning that this reply lacks.
            start = min(shared, _shared_length(prompt, marked))
            inside = [
                start - length
                for token in self._special
                for length in range(1, len(token))
                if written.startswith(token, start - length)
            ]
            return written, min(inside, default=start)
        # The history differs, as when a system prompt moves: the reply follows the prompt's last characters.
        for length in (64, 32, 16, 8, 4):
            at = head.rfind(prompt[-length:])
            if at >= 0 and len(head) - at - length < 32:
                return prompt + written[at + len(prompt[-length:]) :], len(prompt)
        raise RowError(
            f"cannot tell where message {len(messages)} starts in what the template writes. {_ADVICE}"
        )


def _styled(messages: Sequence[Message], text_arguments: bool, with_ids: bool) -> list[Message]:
    styled: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{**call, "function": dict(call["function"])} for call in message["tool_calls"]]
            for number, call in enumerate(calls):
                function = call["function"]
                if text_arguments and not isinstance(function["arguments"], str):
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
                if with_ids:
                    call["was"], call["id"] = call.get("id"), f"c{index:05d}{number:03d}"
            unanswered = [{**call} for call in calls]
            message = {**message, "tool_calls": [{k: v for k, v in c.items() if k != "was"} for c in calls]}
        elif message["role"] == "tool" and with_ids and unanswered:
            call = next((c for c in unanswered if c["was"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        styled.append(message)
    return styled
