"""Keeps a special token that is typed in a message as text, so that `<|im_end|>` in it does not end the turn.

A tokenizer finds its special tokens in the raw text, and normalizes what lies between them afterwards. So a mark is
put inside each typed token before the chat is rendered, and a copy of the tokenizer deletes that mark as its first
step of normalizing. The typed characters are then tokenized with their neighbours, like any other text.
Transformers' `sanitize_control_tokens` gives ids alone, and the replies are found by their offsets in the text.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

from shardrun.trainer.data.chat.messages import Message

MARK = "\ufdd0"
"""A noncharacter, which Unicode sets aside for a program's internal use."""
_ENDS_TEXT = re.compile("end.?of.?(text|sentence)", re.IGNORECASE)


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _marked(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(lambda found: found[0][0] + MARK + found[0][1:], value)
    if isinstance(value, dict):
        return {key: _marked(item, pattern) for key, item in value.items()}
    return [_marked(item, pattern) for item in value] if isinstance(value, list | tuple) else value


class TypedTokens:
    """Decides which special tokens stay text when a message spells them out, and tokenizes them that way.

    `frame` is a plain chat as the template writes it. `own` is `model.add_tokens`, which are always read as tokens.
    """

    def __init__(self, tokenizer: Any, frame: str, own: Collection[str]) -> None:
        self._tokenizer = tokenizer
        added = {
            token.content: token.special
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content.strip()) > 1
            and token.content not in own
            and "think" not in token.content.lower()
        }
        named = [getattr(tokenizer, f"{role}_token") for role in ("bos", "eos", "pad")]
        structure = {token for token in added if token in frame or token in named or _ENDS_TEXT.search(token)}
        # A model may have to write its other special tokens, such as those of a tool call, so a reply keeps them.
        self._in_replies = _any_of(token for token in structure if added[token] or not token[0].isalnum())
        self._elsewhere = _any_of(
            token for token in added if added[token] or self._in_replies.fullmatch(token)
        )

    def find(self, messages: Sequence[Message], tools: Sequence[Any]) -> list[str]:
        """Returns the special tokens that the chat's messages or tools spell out."""
        found = self._elsewhere.findall(str(tools)) if tools else []
        for message in messages:
            found += self._pattern(message).findall(message["content"] if len(message) == 2 else str(message))
        return list(dict.fromkeys(found))

    def _pattern(self, message: Message) -> re.Pattern[str]:
        return self._in_replies if message["role"] == "assistant" else self._elsewhere

    def marked(self, messages: Sequence[Message], tools: Sequence[Any]) -> tuple[list[Message], list[Any]]:
        """Puts `MARK` inside each typed token of the messages and tools. Tokenize the result with `backend`."""
        if not self._tokenizer.is_fast:
            return list(messages), list(tools)
        marked = [_marked(each, self._pattern(each)) for each in messages]
        return marked, _marked(list(tools), self._elsewhere)

    @cached_property
    def backend(self) -> Any:
        """A copy of the Rust tokenizer that deletes `MARK` once it has found the special tokens."""
        from tokenizers import Tokenizer, normalizers

        backend = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        steps = [normalizers.Replace(MARK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return backend

    def stays_text(self, token: str) -> bool:
        """Whether marking keeps this token as text. That fails if the token is also an ordinary vocabulary entry."""
        if not self._tokenizer.is_fast:
            return False
        ids = self.backend.encode(_marked(token, self._elsewhere), add_special_tokens=False).ids
        return self._tokenizer.convert_tokens_to_ids(token) not in ids
