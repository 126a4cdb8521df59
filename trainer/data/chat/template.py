"""Finds each reply in a rendered chat, for any chat template and without `{% generation %}` markers.

A reply is what the template writes after the generation prompt, up to its end-of-turn token. What a template can write
is learned by rendering small probe chats. If it closes a turn only by opening the next (GLM), the next role's token is
trained. If it writes a reply's text after a call's result (Gemma 4), the text is trained before the call. If no special
token ends a turn, the encoder trains EOS after the last reply.
"""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Any

from shardrun.trainer.data.chat.call_styles import (
    has_parallel_calls,
    has_text_beside_calls,
    one_call_per_turn,
    styled_calls,
    with_marked_call,
)
from shardrun.trainer.data.chat.clock import DATE_ARGUMENT, date_for, stopped_clock
from shardrun.trainer.data.chat.messages import Message
from shardrun.trainer.data.readers.rows import RowError, check_characters
from shardrun.trainer.data.shared_start import shared_length
from shardrun.trainer.util.errors import UserError

TEMPLATE_ADVICE = "Set model.chat_template=chatml to use the built-in template"
_MARK, _THOUGHT, _CALL_MARK = "Zq7mark", "Zq7thought", "Zq7call"
_SWITCH = re.compile("think|reason")
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": _MARK}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key"}},
    "required": [],
}
_TOOL = {"type": "function", "function": {"name": "probe", "description": _MARK, "parameters": _PARAMETERS}}
_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"key": "Zq7argument"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": _THOUGHT}

Tools = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Turn:
    """A reply in the context that it is generated in: `text[start:end]`, with its end-of-turn token."""

    text: str
    start: int
    end: int
    note: str | None = None
    """A warning for the user, if the reply does not follow the generation prompt."""


def template_source(tokenizer: Any) -> str:
    """The text of a tokenizer's chat template, or of all of them if it has several."""
    template = tokenizer.chat_template or ""
    return "".join(template.values()) if isinstance(template, dict) else template


def _thinking(reasoning: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n"


def reasoning_of(message: Message) -> str:
    """A message's reasoning: its `reasoning_content`, or else the `<think>` block that starts its text."""
    before, closed, _ = message["content"].partition("</think>")
    return (message.get("reasoning_content") or (before.replace("<think>", "") if closed else "")).strip()


class ChatTemplate:
    """A tokenizer's chat template, with what probing it has shown about the way it writes turns."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        self.today = date_for(template_source(tokenizer), arguments)
        """The date that the template gets in place of the clock's, so that no token depends on the day."""
        self._special = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()
        ]
        try:
            bare, prompt = self.render([_QUESTION]), self.render([_QUESTION], prompt=True)
            head, found, self._tail = self.render([_QUESTION, _ANSWER]).rpartition(_MARK)
        except RowError as error:
            raise UserError(f"model.chat_template cannot write a question and its answer: {error}.") from None
        if not found:
            raise UserError(f"The chat template does not write the assistant's replies. {TEMPLATE_ADVICE}.")
        # A template that has no generation prompt still has a role header, which is not part of a reply.
        header = head[len(prompt) :].rstrip(" ") if bare == prompt and head.startswith(prompt) else ""
        self._header = header if header.strip() else ""
        places = [
            (self._tail.find(token), -len(token), token) for token in self._special if token in self._tail
        ]
        self.end_of_turn: str | None = min(places)[2] if places else None
        """The special token that ends a reply, if the template has one."""
        closing = self._tail.partition(self.end_of_turn)[:2] if self.end_of_turn else [self._tail.rstrip()]
        self.closing = "".join(closing)
        """The text after a reply's content that is trained with it, up to and including `end_of_turn`."""
        # Some templates close the reply's text with one token, and then every turn with EOS.
        eos = tokenizer.eos_token
        if (
            self.end_of_turn
            and eos
            and _MARK + self.closing + eos in self._try([_QUESTION, _ANSWER, _QUESTION])
        ):
            self.end_of_turn = eos
            self.closing += eos
        # GLM closes no turn. Its model stops by writing the next role's token.
        self._next_role = "" if self.end_of_turn else self._opener([_QUESTION, _ANSWER], _QUESTION)
        if self._next_role:
            self.end_of_turn, self.closing = self._next_role.strip(), self.closing + self._next_role

    def _opener(self, messages: Sequence[Message], following: Message, tools: Tools = ()) -> str:
        """Returns the special token that opens the message `following`, with any whitespace before it, or an empty
        text.
        """
        before, after = self._try(messages, tools).rstrip(), self._try([*messages, following], tools)
        rest = after[len(before) :] if before and after.startswith(before) else ""
        token = max(
            (token for token in self._special if rest.lstrip().startswith(token)), key=len, default=""
        )
        return rest[: rest.find(token) + len(token)]

    @cached_property
    def call_closing(self) -> str:
        """The text that ends a tool call. It is `closing`, unless the model stops by writing the next role's token."""
        if not self._next_role or self._call_style is None:
            return self.closing
        *chat, result = styled_calls([_QUESTION, _CALLING, _RESULT], *self._call_style)
        return self._opener(chat, result, [_TOOL]) or self._next_role

    @property
    def stop_tokens(self) -> list[str]:
        """The special tokens that end a reply or a tool call."""
        return list(filter(None, [self.end_of_turn, self._next_role and self.call_closing.strip()]))

    @cached_property
    def _variables(self) -> frozenset[str]:
        """The template's possible variables: the words in its source, except Transformers' own options."""
        options = set(inspect.signature(self._tokenizer.apply_chat_template).parameters) - {"documents"}
        words = frozenset(re.findall(r"\w+", template_source(self._tokenizer)))
        if self.today:
            words |= {DATE_ARGUMENT}
        return words - options - {"messages", "conversations", "self"}

    def ignored_arguments(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self._variables]

    def with_arguments(self, arguments: Mapping[str, Any]) -> "ChatTemplate":
        """Returns the template with these variables added or overridden. Raises `RowError` if they break it."""
        known = {name: value for name, value in arguments.items() if name in self._variables}
        try:
            return ChatTemplate(self._tokenizer, {**self._arguments, **known}) if known else self
        except UserError as error:
            raise RowError(f"with its chat_template_kwargs, {str(error).rstrip('.')}") from None

    def _apply(self, messages: Sequence[Message], tools: Tools = (), prompt: bool = False) -> str:
        arguments = {**self._arguments, "tokenize": False, "add_generation_prompt": prompt}
        if tools:
            arguments["tools"] = list(tools)
        if self.today:
            source = self._tokenizer.get_chat_template(None, arguments.get("tools"))
            arguments["chat_template"] = stopped_clock(self.today) + source
        try:
            return self._tokenizer.apply_chat_template(list(messages), **arguments)
        except Exception as error:  # A template is a program, which can fail in any way that Python can.
            cause = f"{type(error).__name__}: {str(error)[:200]}".removeprefix("TemplateError: ")
            raise RowError(f"the chat template refuses it ({cause}). {TEMPLATE_ADVICE}") from None

    @cached_property
    def frame(self) -> str:
        """A plain chat as the template writes it, which holds the special tokens that delimit turns."""
        system = [{"role": "system", "content": "Hello"}] if self.writes_system else []
        return self._try([*system, _QUESTION, _ANSWER, _QUESTION], prompt=True) + "".join(self.stop_tokens)

    def writes_date(self) -> bool:
        """Whether the text of a plain chat depends on `today`."""
        if self.today is None:
            return False
        on_another_day = self.with_arguments({DATE_ARGUMENT: "1999-12-30"})
        return self._try([_QUESTION], ()) != on_another_day._try([_QUESTION], ())

    def render(self, messages: Sequence[Message], tools: Tools = (), prompt: bool = False) -> str:
        """Applies the template, with the generation prompt if `prompt`. Raises `RowError` if the template fails."""
        moved = messages[-1]["content"].strip() if self.moves_text(messages[-1:]) else None
        if moved:
            messages = [*messages[:-1], with_marked_call(messages[-1], _CALL_MARK)]
        text = self._apply(messages, tools, prompt)
        if moved:
            text = text.replace(self._call_opening + _CALL_MARK, moved + self._call_opening)
            text = text.replace(_CALL_MARK, "")
        return check_characters(text, "the chat")

    def moves_text(self, messages: Sequence[Message]) -> bool:
        """Whether a reply has text that the template writes after its calls. `render` moves the last message's."""
        return any(map(has_text_beside_calls, messages)) and bool(self._call_opening)

    @cached_property
    def _call_opening(self) -> str:
        """The text before a call's name, if the template writes a reply's text after the call's result. Otherwise
        empty.

        Gemma 4's template does. The model has stopped by then, so it could never generate the text in that place.
        """
        if self._call_style is None:
            return ""
        chat = styled_calls([_QUESTION, {**_CALLING, "content": _MARK}, _RESULT], *self._call_style)
        try:
            text = self._apply(chat)
        except RowError:  # Some templates refuse a text beside a call. A real row then says so.
            return ""
        if not 0 <= text.find(_THOUGHT) < text.find(_MARK):
            return ""
        return text[shared_length(text, self._try([_QUESTION, _ANSWER])) : text.find("probe")]

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """The text that the model generates the next reply from."""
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
        system = [{"role": "system", "content": "Hello"}] if self.writes_system else []
        return _MARK in self._try([*system, _QUESTION], [_TOOL], prompt=True)

    @cached_property
    def _call_style(self) -> tuple[bool, bool] | None:
        """Whether tool calls need their arguments as JSON text, and whether they need ids. None if they are ignored."""
        for style in ((False, False), (False, True), (True, False), (True, True)):
            chat = styled_calls([_QUESTION, _CALLING, _RESULT], *style)
            text = self._try(chat, [_TOOL], prompt=True)
            if "Zq7argument" in text and _THOUGHT in text and "{'key': " not in text:
                return style
        return None

    @cached_property
    def _writes_parallel_calls(self) -> bool:
        other = {**_CALL, "function": {"name": "probe", "arguments": {"key": "Zq7other"}}}
        calls = {"role": "assistant", "content": "", "tool_calls": [_CALL, other]}
        text = self._try(styled_calls([_QUESTION, calls], *self._call_style or (False, False)), [_TOOL])
        return "Zq7argument" in text and "Zq7other" in text

    def splits_calls(self, messages: Sequence[Message]) -> bool:
        """Whether `adapted` gives each tool call a turn of its own, since the template would lose some of them."""
        return has_parallel_calls(messages) and not self._writes_parallel_calls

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
        """Rewrites tool calls, reasoning and the system prompt into the form that this template reads.

        The template would silently drop any other form. Raises `RowError` if it cannot render the chat's tools.
        """
        uses_tools = any("tool_calls" in message or message["role"] == "tool" for message in messages)
        has_calls = any("tool_calls" in message for message in messages)
        if (tools and not self._writes_tools) or (has_calls and self._call_style is None):
            raise RowError(
                f"the row has tools or tool calls, which the model's chat template ignores. {TEMPLATE_ADVICE}"
            )
        messages = one_call_per_turn(messages) if self.splits_calls(messages) else messages
        if uses_tools and self._call_style:
            messages = styled_calls(messages, *self._call_style)
        chat = [self._with_reasoning(each) if each["role"] == "assistant" else each for each in messages]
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
        """Locates the last message as a reply to the others. Also returns the chat as the template renders it.

        The turn's text differs from that rendering if the template drops reasoning or rewrites earlier turns.
        """
        prompt, written = self.prompt(messages[:-1], tools), self.render(messages, tools)
        text, start = written, len(prompt)
        reasoning = reasoning_of(messages[-1])
        off_prompt = not written.startswith(prompt)
        if off_prompt and messages[-2]["role"] == "tool" and self.moves_text(messages[:-1]):
            # The moved text runs into the reply in the rendered chat, so the reply is located without that text.
            bare = [{**each, "content": ""} if "tool_calls" in each else each for each in messages[:-1]]
            shown, _ = self.turn([*bare, messages[-1]], tools)
            text = prompt + shown.text[shown.start : shown.end]
            return replace(shown, text=text, start=len(prompt), end=len(text)), written
        if off_prompt:
            text, start = self._realigned(messages, tools, prompt, written)
            if not reasoning and not text.startswith(prompt):
                if turn := self._with_empty_reasoning(messages, tools, prompt):
                    return turn, written
                # The prompt holds a whole empty block of reasoning, or the like, that no reply is written with.
                if self._try([*messages[:-1], _ANSWER], tools).startswith(_MARK, start):
                    text, start = prompt + text[start:], len(prompt)
        if reasoning and reasoning.splitlines()[0].strip() not in text[start:]:
            # The template strips reasoning even from the last reply, yet the model has to generate it.
            if prompt.rstrip().endswith("</think>"):
                raise RowError(
                    f"the row has reasoning, which the chat template turns off or drops. {TEMPLATE_ADVICE}"
                )
            opened = prompt.rstrip().endswith("<think>")
            thought = _thinking(reasoning).removeprefix("<think>\n" if opened else "")
            text, start = prompt + thought + text[start:].lstrip(), len(prompt)
        if self._tail and text.endswith(self._tail):
            end = len(text) - len(self._tail) + len(self.closing.removesuffix(self._next_role))
        else:
            end = len(text.rstrip()) if self._tail else len(text)
        if end <= start:
            raise RowError(f"the chat template does not write message {len(messages)}. {TEMPLATE_ADVICE}")
        if self._next_role:
            stop = self.call_closing if "tool_calls" in messages[-1] else self._next_role
            if text == written:
                written = text[:end] + stop
            text, end = text[:end] + stop, end + len(stop)
        note = None if text.startswith(prompt) else self._off_prompt_note(bool(reasoning))
        return Turn(text, start, end, note), written

    def _with_empty_reasoning(self, messages: Sequence[Message], tools: Tools, prompt: str) -> Turn | None:
        """Renders a reply with an empty reasoning block, for a generation prompt that opens one. None if that fails."""
        thinking = self._with_reasoning({**messages[-1], "reasoning_content": _THOUGHT})
        try:
            turn, _ = self.turn([*messages[:-1], thinking], tools)
        except RowError:
            return None
        if turn.start != len(prompt) or not turn.text.startswith(prompt + _THOUGHT):
            return None
        text = prompt + turn.text[len(prompt + _THOUGHT) :]
        return replace(turn, text=text, end=turn.end - len(_THOUGHT))

    @cache  # noqa: B019 (a process has few templates)
    def _off_prompt_note(self, has_reasoning: bool) -> str:
        """Warns that a reply does not follow the generation prompt, and names a template variable that fixes it."""
        reply = self._with_reasoning({**_ANSWER, "reasoning_content": _THOUGHT}) if has_reasoning else _ANSWER
        kind = "with" if has_reasoning else "without"
        note = f"a reply {kind} reasoning does not follow the template's generation prompt"
        for name, value in product(sorted(filter(_SWITCH.search, self._variables)), (True, False)):
            with suppress(RowError):
                other = self.with_arguments({name: value})
                if other.render([_QUESTION, reply]).startswith(other.prompt([_QUESTION])):
                    return f"{note}; set model.template_args.{name}={str(value).lower()}, and serve it so too"
        return f"{note}, and no value of model.template_args makes it"

    def _realigned(
        self, messages: Sequence[Message], tools: Tools, prompt: str, written: str
    ) -> tuple[str, int]:
        """Returns a text and the reply's start in it, for a rendering `written` that does not begin with `prompt`."""
        marked = self.render([*messages[:-1], _ANSWER], tools)
        head = marked[: min(marked.rfind(_MARK), shared_length(marked, written))]
        shared = shared_length(prompt, written)
        history = self._try(messages[:-1], tools).removesuffix(self._tokenizer.eos_token or "").rstrip()
        if history and prompt.startswith(history) and shared >= len(history):
            # Only the generation prompt's end differs, as when it opens reasoning that this reply lacks.
            start = min(shared, shared_length(prompt, marked))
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
            f"cannot tell where message {len(messages)} starts in what the template writes. {TEMPLATE_ADVICE}"
        )
