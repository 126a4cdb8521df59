"""The fixes that changed which tokens or labels a row gives.

A checkpoint holds a fingerprint of the examples, so such a fix stops a run that began before it from resuming. The
encoders therefore mark each row that a fix changes with the fix's name, through `EncodedRow.corrections` or
`SetAside.corrections`, and the resume can then say what differs.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Correction:
    """One fix to the way that rows are read."""

    version: int
    """The `row_encoder.ENCODER_VERSION` that brought it."""
    description: str
    """A sentence that tells the user what happens now."""
    ignored_before: str | None = None
    """For a fix that moves rows between the splits: the field with which `data.ignore` gives the earlier ones."""


CORRECTIONS: Mapping[str, Correction] = {
    "turn-flags": Correction(
        3, "Messages that are marked as not to be trained, as by `loss: false`, are not trained."
    ),
    "shared-history": Correction(
        3, "Earlier replies that both sides of a preference pair share are not trained."
    ),
    "preference-marks": Correction(
        3, "Gemini's scored `completions` are read, and `kto_tag: 0` rejects a reply."
    ),
    "dropped-prompt": Correction(3, "A prompt is kept where the response column goes on for several turns."),
    "system-instruction": Correction(3, "The system prompt in Gemini's `systemInstruction` is read."),
    "reasoning-parts": Correction(3, "Every reasoning part of a message is trained as its reasoning."),
    "refusals": Correction(3, "A message's `refusal` is trained as its text."),
    "tool-definitions": Correction(
        3, "Tools that other APIs define are converted to the form that templates read."
    ),
    "tool-contents": Correction(3, "Tool calls and their results are read whole, whichever keys hold them."),
    "split-turns": Correction(3, "A reply and the tool calls in the messages right after it are one turn."),
    "parallel-calls": Correction(
        3, "Each tool call gets a turn of its own where the template writes only one."
    ),
    "row-template-args": Correction(3, "A row's `chat_template_kwargs` are passed to the chat template."),
    "role-stops": Correction(
        3, "Where a model stops by writing the next role's token, that token is trained."
    ),
    "generation-prompt": Correction(3, "A reply without reasoning is trained after the generation prompt."),
    "text-before-calls": Correction(3, "The text beside a tool call is trained before the call."),
    "languages": Correction(
        3, "A source and a target are tagged with the languages that their columns name."
    ),
    "unlabelled-rows": Correction(3, "Rows with the label -1 are set aside, and not scored as missed."),
    "split-column": Correction(
        4,
        "A column of split names divides its file. data.ignore=[split] reads it as before, and keeps the curve.",
        ignored_before="split",
    ),
    "listed-scores": Correction(
        4,
        "Replies are ranked by a `score` or `rank` list beside them, and a row without scores is set aside.",
    ),
    "templated-rows": Correction(
        4, "Text that has a chat template applied already is not wrapped again, and its end is trained once."
    ),
    "typed-tokens": Correction(4, "A special token that is spelled out in a message stays text."),
    "template-date": Correction(4, "A chat template that writes today's date is given a fixed one."),
    "spaced-labels": Correction(4, "Labels with spaces between them, such as `0 2`, are several labels."),
    "short-floats": Correction(4, "A 32-bit float is read as it was written, such as 0.1."),
    "masked-parts": Correction(
        4, "The parts of a reply that are marked as not to be trained are not trained."
    ),
}
