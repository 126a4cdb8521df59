"""The tokenizer as the job wants it: its chat template, added tokens, and the tokens that pad and stop."""

import json
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job, Model
from shardrun.trainer.data.cache import digest, file_digest
from shardrun.trainer.data.causal_shapes import holds_chats
from shardrun.trainer.data.chat_template import ChatTemplate
from shardrun.trainer.model.files import ModelFiles, find_model

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
# What a template from a file means as one token, since no tokenizer comes with it to say so.
_CONTROL_TOKEN = re.compile("<\\|\\w+\\|>|<\uff5c[^\uff5c<>]+\uff5c>|<(?:start|end)_of_turn>")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    """With the chosen chat template and the added tokens, so that saving it exports them."""
    pad_id: int
    trained_token_ids: tuple[int, ...]
    """Tokens that the model's embeddings may never have learned: added ones, and those of a new template."""
    stop_ids: tuple[int, ...]
    """EOS and the template's end-of-turn token."""
    leading_ids: tuple[int, ...] = ()
    """What the tokenizer puts before any text: BOS, or nothing."""
    template: ChatTemplate | None = None
    fingerprint: str = ""


def _load_tokenizer(folder: Path, name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        raise UserError(
            f"{name} has no tokenizer (tokenizer.json). Save the model's tokenizer into its folder."
        )
    # Mistral's own tokenizer package takes neither templates nor added tokens.
    options = {"mistral_format": False} if find_spec("mistral_common") else {}
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    except (OSError, ValueError, ImportError, KeyError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} runs its own code. If you trust it, set model.trust_remote_code=true."
            ) from None
        raise UserError(
            f"Cannot load the tokenizer of {name}: {' '.join(str(error).split())[:300]}"
        ) from None


def _leading_ids(tokenizer: Any) -> tuple[int, ...]:
    marked, plain = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return tuple(marked[: marked.index(plain[0])]) if plain and plain[0] in marked else ()


def _template_text(tokenizer: Any) -> str:
    template = tokenizer.chat_template or ""
    return "".join(template.values()) if isinstance(template, dict) else template


def _other_template(job: Job, tokenizer: Any) -> tuple[Any, list[str]]:
    """The template that the job asks for, and the tokens that it needs."""
    name = job.model.chat_template or "chatml"
    if name == "chatml":
        text = Path(__file__).with_name("chatml.jinja").read_text()
        return "{{- bos_token -}}\n" * bool(_leading_ids(tokenizer)) + text, _CONTROL_TOKEN.findall(text)
    path = Path(name)
    if path.is_absolute() and not path.is_dir():
        try:
            text = path.read_text(encoding="utf-8-sig")
            text = json.loads(text)["chat_template"] if path.suffix == ".json" else text
            return text, _CONTROL_TOKEN.findall(text)
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = getattr(error, "strerror", None) or "it holds no template"
            raise UserError(
                f"model.chat_template: cannot read {path}: {cause}. Give `chatml`, a Jinja file or a model."
            ) from None
    try:
        folder = path if path.is_dir() else find_model(Model(name=name)).tokenizer_folder
    except UserError as error:
        raise UserError(f"model.chat_template should be `chatml`, a file or a model. {error}") from None
    other = _load_tokenizer(folder, name, job.model.trust_remote_code)
    if not other.chat_template:
        raise UserError(f"model.chat_template: {name} has no chat template. Name another model, or `chatml`.")
    template, text = other.chat_template, _template_text(other)
    if isinstance(template, str) and other.eos_token and "eos_token" in text and not tokenizer.eos_token:
        tokenizer.add_special_tokens({"eos_token": other.eos_token})
    return template, [token for token in other.get_added_vocab() if token.strip() and token in text]


def _set_template(job: Job, tokenizer: Any) -> list[str]:
    """Returns the tokens of a template that is new to the model."""
    if job.model.chat_template is None and (tokenizer.chat_template or not holds_chats(job)):
        return []
    template, needed = _other_template(job, tokenizer)
    if template == tokenizer.chat_template:
        return []
    tokenizer.chat_template = template
    present = tokenizer.get_added_vocab()
    tokenizer.add_tokens(
        [token for token in dict.fromkeys(needed) if token not in present], special_tokens=True
    )
    text = _template_text(tokenizer)
    return [token for token in tokenizer.get_added_vocab() if token.strip() and token in text]


def _set_pad_token(tokenizer: Any, config: Any) -> list[str]:
    """Padding is masked by position, never by id, so any token can pad. Returns one that had to be added."""
    if tokenizer.pad_token_id is not None:
        return []
    stated = getattr(config, "pad_token_id", None)
    special = tokenizer.added_tokens_decoder
    token = special[stated].content if isinstance(stated, int) and stated in special else None
    token = token or tokenizer.eos_token or tokenizer.unk_token or tokenizer.sep_token
    tokenizer.add_special_tokens({"pad_token": token or "<pad>"})
    return [] if token else ["<pad>"]


def load_vocabulary(job: Job, files: ModelFiles, config: Any) -> Vocabulary:
    import transformers

    folder = files.tokenizer_folder
    tokenizer = _load_tokenizer(folder, job.model.name, job.model.trust_remote_code)
    causal = job.task == "causal-lm"
    if not causal and job.model.chat_template:
        raise UserError(f"model.chat_template is for causal-lm, not {job.task}. Remove it.")
    trained = _set_template(job, tokenizer) if causal else []
    if job.model.add_tokens:
        present = tokenizer.get_added_vocab()
        tokenizer.add_tokens([token for token in job.model.add_tokens if token not in present])
    trained += [*job.model.add_tokens, *_set_pad_token(tokenizer, config)]
    template = (
        ChatTemplate(tokenizer, job.model.template_args) if causal and tokenizer.chat_template else None
    )
    stops = [tokenizer.eos_token, template.end_of_turn if template else None]
    paths = sorted({path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()})
    contents = [
        [file_digest(path) for path in paths],
        [type(tokenizer).__name__, transformers.__version__],
        [tokenizer.get_added_vocab(), tokenizer.special_tokens_map, tokenizer.chat_template],
    ]
    return Vocabulary(
        tokenizer=tokenizer,
        pad_id=tokenizer.pad_token_id,
        trained_token_ids=tuple(sorted(set(tokenizer.convert_tokens_to_ids(trained)))),
        stop_ids=tuple(tokenizer.convert_tokens_to_ids([token for token in dict.fromkeys(stops) if token])),
        leading_ids=_leading_ids(tokenizer),
        template=template,
        fingerprint=digest(contents),
    )
