"""Renders a chat as few times as possible, so that each trained reply appears once, in the context it was made in.

A reply is located by rendering the chat up to it, which takes quadratic time over all replies. A long chat takes two
shortcuts that give the same examples: it locates each reply from the one before, and skips those past the length limit.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from shardrun.trainer.data.chat.messages import Message, is_trained_reply
from shardrun.trainer.data.chat.template import ChatTemplate, Tools, Turn, reasoning_of
from shardrun.trainer.data.readers.rows import RowError

LONG_CHAT = 32
"""The number of messages above which the shortcuts save time."""


@dataclass
class RenderedChat:
    """One rendering of a chat, and the replies that the model would generate in exactly that context."""

    text: str
    replies: list[tuple[Turn, Message]] = field(default_factory=list)


def _within_reach(
    template: ChatTemplate,
    messages: list[Message],
    tools: Tools,
    indexes: list[int],
    fits: Callable[[str], bool],
) -> list[int]:
    """Drops the replies past the length limit, except those whose rendering may also hold a reply that fits.

    Templates shorten earlier turns when a user speaks, so the context does not grow steadily. This bisects first over
    the user's messages, and then over the replies between two of them, since each of those sequences does grow.
    """

    def is_beyond(end: int) -> bool:
        return not fits(template.prompt(messages[:end], tools))

    ends = [index + 1 for index in range(indexes[-1]) if messages[index]["role"] == "user"]
    try:
        count = bisect_left(ends, True, key=is_beyond) if ends and is_beyond(ends[-1]) else len(ends)
        start, stop = [0, *ends, len(messages)][count : count + 2]
        between = [index for index in indexes if start <= index < stop]
        fitting = between[: bisect_left(between, True, key=is_beyond)]
    except RowError:
        return indexes  # If the error affects a reply, locating that reply raises it again.
    return sorted({*(index for index in indexes if index < start), *fitting, *between[-1:], indexes[-1]})


def _chained_turns(
    template: ChatTemplate, messages: list[Message], tools: Tools, indexes: Sequence[int], text: str
) -> dict[int, Turn]:
    """Locates each reply in `text`, a rendering of the whole chat, from the reply before it. Stops at the first miss.

    Each reply is rendered in a short chat: the messages before the first reply, then those from the previous reply on.
    It is found if `text` has the same opening, and the same text from the previous reply's start to this one's end.
    """
    turns: dict[int, Turn] = {}
    first = next(index for index, message in enumerate(messages) if index and message["role"] == "assistant")
    head = messages[:first]
    try:
        first_turn, _ = template.turn(messages[: first + 1], tools)
        opening = first_turn.text[: first_turn.start]
        previous, previous_start = first, len(opening)
        if not text.startswith(opening):
            return turns
        for index in indexes:
            short, _ = template.turn(head + messages[previous : index + 1], tools)
            new_text = short.text[len(opening) : short.end]
            same_opening = short.text.startswith(opening, 0, short.start)
            if not (same_opening and text.startswith(new_text, previous_start)):
                break
            shift = previous_start - len(opening)
            turns[index] = replace(short, text=text, start=short.start + shift, end=short.end + shift)
            previous, previous_start = index, turns[index].start
    except RowError:
        pass  # The remaining replies are rendered in their whole context, which reports any true fault.
    return turns


def render_replies(
    template: ChatTemplate, messages: list[Message], tools: Tools, train_on: str, fits: Callable[[str], bool]
) -> list[RenderedChat]:
    """Returns the renderings that hold the trained replies, in order. Raises `RowError`.

    One is enough unless the template rewrites earlier turns, such as by dropping their reasoning. `messages` come
    from `ChatTemplate.adapted`, and `fits` tells whether a text is within the length limit.
    """
    indexes = [index for index, message in enumerate(messages) if index and is_trained_reply(message)]
    indexes = indexes[-1:] if train_on == "last" else indexes
    is_long = len(messages) > LONG_CHAT and len(indexes) > 1
    if is_long:
        indexes = _within_reach(template, messages, tools, indexes, fits)
    renderings: list[RenderedChat] = []
    chained: dict[int, Turn] = {}
    for index in reversed(indexes):
        if index in chained:
            renderings[0].replies.append((chained[index], messages[index]))
            continue
        try:
            turn, written = template.turn(messages[: index + 1], tools)
        except RowError:
            # Some templates write nothing before a user has spoken, so a greeting stays context.
            if renderings and all(message["role"] != "user" for message in messages[:index]):
                continue
            raise
        if not renderings and index + 1 < len(messages) and turn.text == written:
            renderings.append(RenderedChat(template.render(messages, tools)))
        needed = turn.text[: turn.end]
        rendering = next((each for each in renderings if each.text.startswith(needed)), None)
        if rendering is None:
            is_held = train_on == "all" and any(each.replies for each in renderings)
            if is_held and not reasoning_of(messages[index]):
                continue
            renderings.append(rendering := RenderedChat(turn.text))
        rendering.replies.append((turn, messages[index]))
        if is_long and index == indexes[-1]:
            chained = _chained_turns(template, messages, tools, indexes[:-1], renderings[0].text)
    return [RenderedChat(each.text, each.replies[::-1]) for each in reversed(renderings) if each.replies]
