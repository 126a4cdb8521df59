"""What the stages train: the real sizes, and tiny ones that try the script itself."""

from typing import Any, NamedTuple


class Model(NamedTuple):
    """A Llama with random weights."""

    name: str
    config: dict[str, Any]


class Size(NamedTuple):
    """The models, and how much is trained to time them."""

    lora_model: Model
    full_model: Model
    """Small enough for a full fine-tune on one device."""
    length: int
    """Tokens in each row."""
    batch_size: int
    """Rows in each step."""
    warmup_steps: int
    """Steps that are not timed, since kernels are compiled and memory is reserved in them."""
    timed_steps: int


def _llama(name: str, vocabulary: int, hidden: int, mlp: int, layers: int, heads: int, tied: bool) -> Model:
    config = {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 131072,
    }
    return Model(name, config)


_TINY = _llama("tiny-llama", 1000, 128, 256, 2, 4, tied=False)
SIZES = {
    "8b": Size(
        lora_model=_llama("llama-3.1-8b-shape", 128256, 4096, 14336, 32, 32, tied=False),
        full_model=_llama("llama-3.2-1b-shape", 128256, 2048, 8192, 16, 32, tied=True),
        length=4096,
        batch_size=8,
        warmup_steps=1,
        timed_steps=5,
    ),
    "tiny": Size(_TINY, _TINY, length=128, batch_size=4, warmup_steps=1, timed_steps=3),
}
