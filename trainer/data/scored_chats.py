"""Keeps the chat of an eval or test example, so that a model or a server can be asked for each of its replies."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from shardrun.trainer.data.chat.call_styles import one_call_per_turn, styled_calls
from shardrun.trainer.data.chat.messages import Message, is_trained_reply
from shardrun.trainer.data.chat.template import ChatTemplate
from shardrun.trainer.data.chat.tools import Tool
from shardrun.trainer.data.tokenizer import Tokenizer

_API_KEYS = ("role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id")


@lru_cache(maxsize=64)
def _with_arguments(template: ChatTemplate, arguments: str) -> ChatTemplate:
    return template.with_arguments(json.loads(arguments))


def row_template(template: ChatTemplate, arguments: Mapping[str, Any]) -> ChatTemplate:
    """The template with a row's own variables. Probing one takes many renderings, so rows share the result."""
    if not arguments:
        return template
    return _with_arguments(template, json.dumps(arguments, default=str, skipkeys=True))


@dataclass(frozen=True)
class ScoredChat:
    """A chat with its system prompt. An example's details hold one, as a dict, that ends with the scored reply."""

    messages: list[Message]
    tools: list[Tool]
    template_args: Mapping[str, Any]

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> Self | None:
        """The chat in an example's details. None for a row that is no chat."""
        return cls(**details["chat"]) if "chat" in details else None

    @property
    def replies(self) -> list[int]:
        """The indexes of the replies that are not marked as untrained."""
        return [at for at, message in enumerate(self.messages) if at and is_trained_reply(message)]

    @property
    def question(self) -> str | None:
        """The user's last message."""
        return next((each["content"] for each in reversed(self.messages) if each["role"] == "user"), None)

    def before(self, index: int) -> Self:
        """Returns the chat up to, but not including, the message at `index`."""
        return replace(self, messages=self.messages[:index])

    def template(self, tokenizer: Tokenizer) -> ChatTemplate:
        assert tokenizer.template is not None
        return row_template(tokenizer.template, self.template_args)

    def prompt(self, tokenizer: Tokenizer) -> str:
        """The text from which the next reply is generated, as in training."""
        template = self.template(tokenizer)
        return template.prompt(template.adapted(self.messages, self.tools), self.tools)

    def prompt_ids(self, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.chat_prompt_ids(self.template(tokenizer), self.messages, self.tools)

    def with_call_ids(self) -> Self:
        """The chat with an id for each tool call and its result, which servers insist on."""
        return replace(self, messages=styled_calls(self.messages, text_arguments=False, with_ids=True))

    def as_request(self) -> dict[str, Any]:
        """The chat as the body of a request to OpenAI's chat API."""
        messages = styled_calls(self.messages, text_arguments=True, with_ids=False)
        body = {
            "messages": [{key: each[key] for key in _API_KEYS if key in each} for each in messages],
            "tools": self.tools,
            "chat_template_kwargs": self.template_args,
        }
        return {key: value for key, value in body.items() if value}

    def up_to_reply(self, tokenizer: Tokenizer, cut_at: int | None) -> Self:
        """Returns the chat up to its last trained reply, with its tool calls split into turns as in training.

        For a chat that was cut, `cut_at` is the length of the prompt of the last reply that fits.
        """
        splits = self.template(tokenizer).splits_calls(self.messages)
        chat = replace(self, messages=one_call_per_turn(self.messages)) if splits else self
        last = chat.replies[-1]
        if cut_at is not None:
            distances = {}
            for last in chat.replies:
                length = len(chat.before(last).prompt_ids(tokenizer))
                distances[last] = abs(length - cut_at)
                if length >= cut_at:
                    break
            last = min(distances, key=distances.__getitem__)
        return chat.before(last + 1)
