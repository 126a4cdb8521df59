"""Cuts a long text into windows, each of which repeats the special tokens and any question."""

from dataclasses import dataclass
from typing import Any

from shardrun.trainer.data.readers.rows import SetAside
from shardrun.trainer.data.row_encoder import RowEncoder
from shardrun.trainer.util.errors import UserError


@dataclass(frozen=True)
class Framed:
    """A tokenized text inside its frame: the special tokens and any question, which every window repeats."""

    input_ids: list[int]
    token_type_ids: list[int] | None
    first: int
    """The position of the text's first token."""
    offsets: list[tuple[int, int]]
    """The start and end character of each of the text's tokens."""

    @property
    def frame_length(self) -> int:
        return len(self.input_ids) - len(self.offsets)

    def window(self, start: int, stop: int) -> tuple[list[int], list[int] | None]:
        """The input ids and token types of one window: the frame around the text's tokens `start:stop`."""

        def cut(values: list[int]) -> list[int]:
            after = self.first + len(self.offsets)
            return values[: self.first] + values[self.first + start : self.first + stop] + values[after:]

        return cut(self.input_ids), cut(self.token_type_ids) if self.token_type_ids else None


def frame(tokenizer: Any, text: str, question: str | None = None) -> Framed:
    """Tokenizes the text, after the question if there is one. Raises `SetAside` if the text has no tokens."""
    texts = (text,) if question is None else (question, text)
    tokens = tokenizer(*texts, return_offsets_mapping=True, return_attention_mask=False, verbose=False)
    own = [at for at, sequence in enumerate(tokens.sequence_ids()) if sequence == len(texts) - 1]
    if not own:
        raise SetAside("the text is empty")
    offsets = tokens["offset_mapping"][own[0] : own[-1] + 1]
    return Framed(tokens["input_ids"], tokens.get("token_type_ids"), own[0], offsets)


def window_overlap(encoder: RowEncoder) -> int:
    """Returns the overlap of windows in tokens. Raises `UserError` for too large a stride, or for a slow tokenizer."""
    if not encoder.tokenizer.hf.is_fast:
        raise UserError(
            f"{encoder.job.task} needs a tokenizer that gives character offsets, and that of "
            f"{encoder.job.model.name} does not. Use a model that has a tokenizer.json."
        )
    stride = encoder.job.data.stride
    if stride is None:
        return min(128, encoder.max_length // 4)
    if stride >= encoder.max_length - encoder.tokenizer.hf.num_special_tokens_to_add(pair=True):
        raise UserError(
            f"data.stride ({stride}) leaves no new token in a window of {encoder.max_length}. "
            "Lower it, or raise data.max_length."
        )
    return stride
