"""Handles rows that already have a chat template applied, so that they do not get a second one or a second EOS."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from shardrun.trainer.data.causal.formats import is_lone_reply
from shardrun.trainer.data.causal.records import Chat, Continuation
from shardrun.trainer.data.chat.messages import Message
from shardrun.trainer.data.readers.rows import SetAside
from shardrun.trainer.data.tokenizer import CONTROL_TOKEN, Tokenizer

_AS_WRITTEN = "the prompt has a chat template applied already, so it is taken as it is"
_FOREIGN = (
    "the prompt is in another model's chat template, and is taken as it is; messages would get this one's"
)
_AFTER_STOP = "the reply goes on after its end token, and is trained up to that"
_OTHER_MARKERS = r"\[/?INST\]|</?s>|<bos>"
# What may follow the last special token of a generation prompt: a role's name, and an opened or empty reasoning.
_HEADER = r"\s*(?:assistant|model)?:?\s*(?:<think>\s*(?:</think>\s*)?)?"


def _find_at_end(text: str, stop: str) -> int:
    return text.rfind(stop) if text.rstrip().endswith(stop) else -1


class TemplatedRows:
    """Recognizes templated text by the tokenizer's special tokens, and by the markers of common templates."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._template = tokenizer.template
        self._own = frozenset(token for token in tokenizer.hf.get_added_vocab() if token.strip())
        special = [each.content for each in tokenizer.hf.added_tokens_decoder.values() if each.special]
        self._marker = re.compile("|".join([CONTROL_TOKEN.pattern, _OTHER_MARKERS, *map(re.escape, special)]))
        self._stops = tuple(tokenizer.hf.convert_ids_to_tokens(list(tokenizer.stop_ids)))

    def is_templated(self, prompt: str) -> bool:
        """Whether a prompt starts with a template's marker, and ends where a reply begins."""
        if not self._marker.match(prompt.lstrip()):
            return False
        *earlier, last = self._marker.finditer(prompt)
        return bool(earlier) and bool(re.fullmatch(_HEADER, prompt[last.end() :], re.IGNORECASE))

    def prompt_in(self, messages: Sequence[Message]) -> str | None:
        """Returns the last message's text if it is a templated prompt that holds all earlier messages, or None."""
        text = messages[-1]["content"] if messages and messages[-1]["role"] == "user" else ""
        if not text or not self.is_templated(text):
            return None
        return text if all(each["content"].strip() in text for each in messages[:-1]) else None

    def as_continuation(self, chat: Chat) -> Continuation | None:
        """Converts a chat of a templated prompt and its reply to a `Continuation`. Returns None for any other chat."""
        reply = chat.messages[-1]
        if not is_lone_reply([reply]) or (prompt := self.prompt_in(chat.messages[:-1])) is None:
            return None
        text = reply["content"]
        is_own = all(marker in self._own for marker in self._marker.findall(prompt))
        if is_own and self._template and not any(stop in text for stop in self._stops):
            text += self._template.end_of_turn or ""
        return Continuation(prompt, text, (*chat.findings.notes, _AS_WRITTEN if is_own else _FOREIGN))

    def up_to_stop(self, record: Continuation) -> Continuation:
        """Cuts the completion after its first stop token, if the prompt is templated or only whitespace follows it."""
        text = record.completion
        find = text.find if self.is_templated(record.prompt) else partial(_find_at_end, text)
        if not (found := [(at, at + len(stop)) for stop in self._stops if (at := find(stop)) >= 0]):
            return record
        start, end = min(found)
        notes = record.notes
        if text[end:].strip():
            notes += (_AFTER_STOP,)
        if not text[:start].strip():
            raise SetAside("there is no reply to train on")
        if end == len(text) and text.endswith(self._stops[0]):
            return record
        return replace(record, completion=text[:end], notes=notes)

    def without_typed_stops(self, chat: Chat) -> Chat:
        """Strips the stop tokens that end the replies, since the template adds its own.

        A token that follows a word and a space stays, because the reply is then talking about that token.
        """
        messages = list(chat.messages)
        for index, message in enumerate(messages):
            text = message["content"].rstrip()
            if message["role"] != "assistant" or not text.endswith(self._stops):
                continue
            while stop := next((stop for stop in self._stops if text.endswith(stop)), None):
                text = text.removesuffix(stop)
                is_spoken_of = bool(re.search(r"\w $", text[-2:]))
                text = text.rstrip()
            if text and not is_spoken_of and "segments" not in message:
                messages[index] = message | {"content": text}
        return replace(chat, messages=messages)
