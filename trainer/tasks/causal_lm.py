"""Next-token prediction: chats, completions and plain text."""

from collections.abc import Sequence

from shardrun.trainer.data.causal.encoder import CausalEncoder
from shardrun.trainer.data.examples import Example
from shardrun.trainer.data.preferences.encoders import AnyRowEncoder, RankedEncoder, UnpairedEncoder
from shardrun.trainer.evaluation.predictor import Details, TextGenerator
from shardrun.trainer.model.forward.packed import PackedForward
from shardrun.trainer.tasks.base import Task


class ReplyGenerator(TextGenerator):
    """Generates an example's last reply from the tokens before it. Plain text has no reply, and is skipped."""

    score_names = ("perplexity",)

    def prompt_of(self, example: Example, details: Details) -> Sequence[int] | None:
        length = details.get("prompt_length")
        return example.input_ids[:length].tolist() if length else None


class ChosenReplyGenerator(ReplyGenerator):
    """Generates from each row's prompt, with the best of its replies as the reference."""

    def scored_example(self, row: Sequence[int]) -> int:
        return row[0]


TASK = Task(
    "AutoModelForCausalLM",
    "CAUSAL_LM",
    CausalEncoder,
    PackedForward,
    ReplyGenerator,
    by_rows={
        "ranked": {"encoder": RankedEncoder, "predictor": ChosenReplyGenerator},
        "unpaired": {"encoder": UnpairedEncoder, "predictor": ChosenReplyGenerator},
        "any": {"encoder": AnyRowEncoder, "predictor": ChosenReplyGenerator},
    },
)
