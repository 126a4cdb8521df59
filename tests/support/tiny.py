"""Tiny models, tokenizers and chats, built offline and the same every time."""

import json
import random
from itertools import accumulate
from pathlib import Path

WORDS = (  # noqa: SIM905
    "the of and to in is that it for on with as was are be this by you or an at from have not what can "
    "which will how many your they one all there their more has when about would each time some than "
    "first also into two other most these people water name red green blue cat dog bird tree house river "
    "small large fast slow good day year world city system user assistant tool"
).split()
BOS, EOS, PAD = "<s>", "<|endoftext|>", "<pad>"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

# Each is set where the architecture's config has the key.
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "query_pre_attn_scalar": 8,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "initializer_range": 0.2,
}
_T5_SIZES = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4}
_ENCODERS = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")


def _byte_level(corpus, vocab_size):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [
        (start, word[len(start)])
        for word in [*(f"Ġ{word}" for word in WORDS), "system", "user", "assistant", "ĊĊ", "ĠĠĠ"]
        for start in accumulate(word[:-1])
    ]
    merges = list(dict.fromkeys(merges))
    vocab = {token: index for index, token in enumerate(alphabet + ["".join(pair) for pair in merges])}
    backend = Tokenizer(models.BPE() if corpus else models.BPE(vocab, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if corpus:
        trainer = trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator(corpus, trainer)
    return backend


def make_tokenizer(
    chat_template=CHAT_TEMPLATE, *, pad="own", bos=True, special_tokens=None, corpus=None, vocab_size=2000
):
    """A byte-level BPE tokenizer of about 470 tokens, or of `vocab_size` learned from the texts in `corpus`.

    `pad` is "own", "eos" or None. `special_tokens` are the template's; by default those of CHAT_TEMPLATE.
    """
    from tokenizers import processors
    from transformers import PreTrainedTokenizerFast

    if special_tokens is None:
        special_tokens = ["<|im_start|>", "<|im_end|>"] if chat_template else []
    backend = _byte_level(corpus, vocab_size)
    backend.add_special_tokens([EOS, *[BOS] * bos, *[PAD] * (pad == "own"), *special_tokens])
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", pair=f"{BOS} $A {BOS} $B", special_tokens=[(BOS, backend.token_to_id(BOS))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BOS if bos else None,
        eos_token=EOS,
        pad_token={"own": PAD, "eos": EOS, None: None}[pad],
        chat_template=chat_template,
    )


def _bert_tokenizer():
    from transformers import BertTokenizer

    letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters), *WORDS]
    return BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}, model_max_length=512)


def _t5_tokenizer():
    from tokenizers import processors

    tokenizer = make_tokenizer(None, bos=False)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {EOS}", pair=f"$A {EOS} $B {EOS}", special_tokens=[(EOS, tokenizer.eos_token_id)]
    )
    tokenizer.model_max_length = 512
    return tokenizer


def make_model(folder, architecture="llama", *, tokenizer=None, weights=True, seed=0, **config_overrides):
    """Saves a two-layer model of a transformers `model_type` with its tokenizer, and returns the folder.

    With `weights=False` there is only the config and the tokenizer, which is enough to prepare data.
    """
    import transformers

    if tokenizer is None:
        special = {"t5": _t5_tokenizer, **dict.fromkeys(_ENCODERS, _bert_tokenizer)}
        tokenizer = special.get(architecture, make_tokenizer)()
    defaults = transformers.AutoConfig.for_model(architecture)
    values = {key: value for key, value in _SIZES.items() if hasattr(defaults, key)}
    values = {
        key: value
        for key, value in values.items()
        if not isinstance(getattr(type(defaults), key, 0), property)
    }
    if architecture == "t5":
        values = {**_T5_SIZES, "decoder_start_token_id": tokenizer.pad_token_id}
    elif architecture in _ENCODERS:
        values |= {"hidden_dim": 64} if architecture == "distilbert" else {}
    elif hasattr(defaults, "max_position_embeddings"):
        values["max_position_embeddings"] = 2048 if architecture == "gpt2" else 8192
    values |= {
        key: 0.0 for key, value in defaults.to_dict().items() if "drop" in key and isinstance(value, float)
    }
    values |= {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    values |= {"vocab_size": len(tokenizer), **config_overrides}
    config = transformers.AutoConfig.for_model(architecture, **values)
    folder = Path(folder)
    tokenizer.save_pretrained(folder)
    if not weights:
        config.save_pretrained(folder)
        return folder

    import torch

    kind = "Seq2SeqLM" if architecture == "t5" else "MaskedLM" if architecture in _ENCODERS else "CausalLM"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        getattr(transformers, f"AutoModelFor{kind}").from_config(config).save_pretrained(folder)
    return folder


def make_chats(rows, seed=0):
    """Chats of one to three replies, from about 15 to 300 tokens long. No two are the same."""
    draw = random.Random(seed)

    def text():
        return " ".join(draw.choices(WORDS, k=draw.choice([1, 2, 3, 5, 8, 20, 60])))

    chats = []
    for row in range(rows):
        turns = ["user", "assistant"] * draw.choice([1, 1, 1, 2, 3])
        messages = [{"role": role, "content": text()} for role in turns]
        messages[0]["content"] = f"{row} {messages[0]['content']}"
        chats.append({"messages": messages})
    return chats


def write_rows(path, rows):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_chats(path, rows=40, seed=0):
    return write_rows(path, make_chats(rows, seed))
