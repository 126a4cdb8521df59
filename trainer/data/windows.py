"""A tokenized text with its special tokens set apart, so that any stretch of it can be an example."""

from dataclasses import dataclass
from typing import Any

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.data.encoding import Encoding
from shardrun.trainer.data.rows import SetAside


@dataclass(frozen=True)
class Framed:
    input_ids: list[int]
    token_type_ids: list[int] | None
    first: int
    """The position of the text's first token."""
    offsets: list[tuple[int, int]]
    """The characters of each of the text's tokens."""

    @property
    def frame_length(self) -> int:
        return len(self.input_ids) - len(self.offsets)

    def window(self, start: int, stop: int) -> tuple[list[int], list[int] | None]:
        """The ids and token types of the frame around the text's tokens from `start` up to `stop`."""

        def cut(values: list[int]) -> list[int]:
            after = self.first + len(self.offsets)
            return values[: self.first] + values[self.first + start : self.first + stop] + values[after:]

        return cut(self.input_ids), cut(self.token_type_ids) if self.token_type_ids else None


def frame(tokenizer: Any, text: str, question: str | None = None) -> Framed:
    texts = (text,) if question is None else (question, text)
    tokens = tokenizer(*texts, return_offsets_mapping=True, return_attention_mask=False, verbose=False)
    own = [at for at, sequence in enumerate(tokens.sequence_ids()) if sequence == len(texts) - 1]
    if not own:
        raise SetAside("the text is empty")
    offsets = tokens["offset_mapping"][own[0] : own[-1] + 1]
    return Framed(tokens["input_ids"], tokens.get("token_type_ids"), own[0], offsets)


def window_overlap(encoding: Encoding) -> int:
    """`data.stride`, for a task that cuts rows into windows and so needs each token's characters."""
    if not encoding.tokenizer.is_fast:
        raise UserError(
            f"{encoding.job.task} needs a tokenizer that gives character offsets, and that of "
            f"{encoding.job.model.name} does not. Use a model that has a tokenizer.json."
        )
    stride = encoding.job.data.stride
    if stride is None:
        return min(128, encoding.max_length // 4)
    if stride >= encoding.max_length - encoding.tokenizer.num_special_tokens_to_add(pair=True):
        raise UserError(
            f"data.stride ({stride}) leaves no new token in a window of {encoding.max_length}. "
            "Lower it, or raise data.max_length."
        )
    return stride
