"""Loads the tokenizer, and sets up its chat template, added tokens, padding token and stop tokens for a job."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardrun.trainer.config.job import Job, Model
from shardrun.trainer.config.model_files import ModelFiles, find_model, tokenizer_files
from shardrun.trainer.data.chat.messages import Message
from shardrun.trainer.data.chat.template import ChatTemplate, Tools, template_source
from shardrun.trainer.data.chat.typed_tokens import MARK, TypedTokens
from shardrun.trainer.data.languages import set_languages
from shardrun.trainer.run.cache import digest, file_digest
from shardrun.trainer.run.files import read_json
from shardrun.trainer.run.migrations import build_rules
from shardrun.trainer.util.decoding import read_text
from shardrun.trainer.util.errors import UserError, one_line

# The special tokens in a template from a file, which comes with no tokenizer to list them.
CONTROL_TOKEN = re.compile("<\\|\\w+\\|>|<\uff5c[^\uff5c<>]+\uff5c>|<(?:start|end)_of_turn>")


@dataclass(frozen=True)
class Tokenizer:
    """The model's tokenizer, with the job's changes to it and the token ids that other code needs."""

    hf: Any
    """Transformers' tokenizer, with the chosen chat template and the added tokens, so that saving it exports them."""
    pad_id: int
    trained_token_ids: tuple[int, ...]
    """Tokens that the model's embeddings may never have learned: added ones, and those of a new template."""
    stop_ids: tuple[int, ...]
    """EOS and the template's tokens that end a reply or a call."""
    own_special_ids: frozenset[int] = frozenset()
    """BOS, EOS and the special tokens of the model's own template, except those in `model.add_tokens`."""
    added_ids: tuple[int, ...] = ()
    """The tokens that the job or its template adds to the vocabulary."""
    leading_ids: tuple[int, ...] = ()
    """What the tokenizer puts before any text: BOS, or nothing."""
    unknown_id: int | None = None
    """The token for characters that the vocabulary lacks. None if there is none, or it also marks a start or end."""
    template: ChatTemplate | None = None
    generation_options: Mapping[str, int] = field(default_factory=dict)
    """Options of `generate` that make a multilingual model write the target's language."""
    fingerprint: str = ""
    """A hash of everything that affects tokenization, for the data cache's key."""
    added_by_job: tuple[str, ...] = ()
    """`model.add_tokens`."""

    @cached_property
    def typed_tokens(self) -> TypedTokens:
        return TypedTokens(self.hf, self.template.frame if self.template else "", self.added_by_job)

    def tokenize(self, text: str) -> Any:
        """Encodes a text, adding no special tokens. The Rust tokenizer is several times faster than `hf`."""
        backend = self.typed_tokens.backend if MARK in text else self.hf.backend_tokenizer
        # Any call of the tokenizer may leave its truncation or padding switched on.
        backend.no_truncation()
        backend.no_padding()
        return backend.encode(text, add_special_tokens=False)

    def ids(self, text: str) -> list[int]:
        return self.tokenize(text).ids if self.hf.is_fast else self.hf.encode(text, add_special_tokens=False)

    def chat_prompt_ids(self, template: ChatTemplate, messages: Sequence[Message], tools: Tools) -> list[int]:
        """The tokens from which the next reply is generated, as in training. Raises `RowError`."""
        messages, tools = self.typed_tokens.marked(messages, tools)
        return self.ids(template.prompt(template.adapted(messages, tools), tools))


def _from_pretrained(folder: Path, name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    if not tokenizer_files(folder):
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
        raise UserError(f"Cannot load the tokenizer of {name}: {one_line(error)}.") from None


def _leading_ids(tokenizer: Any) -> tuple[int, ...]:
    marked, plain = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return tuple(marked[: marked.index(plain[0])]) if plain and plain[0] in marked else ()


def _unknown_id(tokenizer: Any) -> int | None:
    markers = [getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "cls", "sep")]
    return None if tokenizer.unk_token_id in markers else tokenizer.unk_token_id


def _other_template(job: Job, tokenizer: Any) -> tuple[Any, list[str]]:
    """The template that the job asks for, and the tokens that it needs."""
    name = job.model.chat_template or "chatml"
    if name == "chatml":
        text = resources.files("shardrun.trainer.data.chat").joinpath("chatml.jinja").read_text()
        bos = "{{- bos_token -}}\n" if _leading_ids(tokenizer) else ""
        return bos + text, CONTROL_TOKEN.findall(text)
    path = Path(name)
    if path.is_absolute() and not path.is_dir():
        try:
            text = read_text(path)
            text = json.loads(text)["chat_template"] if path.suffix == ".json" else text
            return text, CONTROL_TOKEN.findall(text)
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = getattr(error, "strerror", None) or "it holds no template"
            raise UserError(
                f"model.chat_template: cannot read {path}: {cause}. Give `chatml`, a Jinja file or a model."
            ) from None
    try:
        folder = path if path.is_dir() else find_model(Model(name=name)).tokenizer_folder
    except UserError as error:
        raise UserError(f"model.chat_template should be `chatml`, a file or a model. {error}") from None
    other = _from_pretrained(folder, name, job.model.trust_remote_code)
    if not other.chat_template:
        raise UserError(f"model.chat_template: {name} has no chat template. Name another model, or `chatml`.")
    template, text = other.chat_template, template_source(other)
    if isinstance(template, str) and other.eos_token and "eos_token" in text and not tokenizer.eos_token:
        tokenizer.add_special_tokens({"eos_token": other.eos_token})
    return template, [token for token in other.get_added_vocab() if token.strip() and token in text]


def _set_template(job: Job, tokenizer: Any, holds_chats: Callable[[Job], bool]) -> list[str]:
    """Installs the job's chat template, or ChatML if chats need one. Returns a new template's special tokens."""
    if job.model.chat_template is None and (tokenizer.chat_template or not holds_chats(job)):
        return []
    template, needed = _other_template(job, tokenizer)
    if template == tokenizer.chat_template:
        return []
    tokenizer.chat_template = template
    present = tokenizer.get_added_vocab()
    missing = [token for token in dict.fromkeys(needed) if token not in present]
    tokenizer.add_tokens(missing, special_tokens=True)
    text = template_source(tokenizer)
    return [token for token in tokenizer.get_added_vocab() if token.strip() and token in text]


def _set_pad_token(tokenizer: Any, config: Any) -> list[str]:
    """Sets a padding token, and returns it in a list if it is new. Any token will do: padding is masked by position."""
    if tokenizer.pad_token_id is not None:
        return []
    stated = getattr(config, "pad_token_id", None)
    special = tokenizer.added_tokens_decoder
    token = special[stated].content if isinstance(stated, int) and stated in special else None
    token = token or tokenizer.eos_token or tokenizer.unk_token or tokenizer.sep_token
    tokenizer.add_special_tokens({"pad_token": token or "<pad>"})
    return [] if token else ["<pad>"]


def load_tokenizer(job: Job, files: ModelFiles, config: Any, holds_chats: Callable[[Job], bool]) -> Tokenizer:
    """Loads the model's tokenizer, and applies the job's chat template and added tokens.

    `holds_chats` reads the job's data. It is called only if the model has no chat template, to see if it needs one.
    """
    import transformers

    folder = files.tokenizer_folder
    tokenizer = _from_pretrained(folder, job.model.name, job.model.trust_remote_code)
    causal = job.traits.causal
    if not causal and job.model.chat_template:
        raise UserError(f"model.chat_template is for causal-lm, not {job.task}. Remove it.")
    if causal and not tokenizer.chat_template and build_rules(job.model).reads_processor_template:
        # A multimodal checkpoint may keep its template with its processor alone.
        tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
    own = "\n".join([template_source(tokenizer), tokenizer.bos_token or "", tokenizer.eos_token or ""])
    own_special = {token for token in tokenizer.get_added_vocab() if token in own} - {*job.model.add_tokens}
    size = len(tokenizer)
    trained = _set_template(job, tokenizer, holds_chats) if causal else []
    if job.model.add_tokens:
        present = tokenizer.get_added_vocab()
        tokenizer.add_tokens([token for token in job.model.add_tokens if token not in present])
    added = tuple(range(size, len(tokenizer)))
    trained += [*job.model.add_tokens, *_set_pad_token(tokenizer, config)]
    template = (
        ChatTemplate(tokenizer, job.model.template_args) if causal and tokenizer.chat_template else None
    )
    stops = [tokenizer.eos_token, *(template.stop_tokens if template else ())]
    contents = [
        [file_digest(path) for path in tokenizer_files(folder)],
        [type(tokenizer).__name__, transformers.__version__],
        [tokenizer.get_added_vocab(), tokenizer.special_tokens_map, tokenizer.chat_template],
    ]
    return Tokenizer(
        hf=tokenizer,
        pad_id=tokenizer.pad_token_id,
        trained_token_ids=tuple(sorted(set(tokenizer.convert_tokens_to_ids(trained)))),
        stop_ids=tuple(tokenizer.convert_tokens_to_ids([token for token in dict.fromkeys(stops) if token])),
        own_special_ids=frozenset(tokenizer.convert_tokens_to_ids(list(own_special))),
        added_ids=added,
        leading_ids=_leading_ids(tokenizer),
        unknown_id=_unknown_id(tokenizer),
        template=template,
        generation_options=set_languages(tokenizer, job.data) if job.traits.encoder_decoder else {},
        fingerprint=digest(contents),
        added_by_job=tuple(job.model.add_tokens),
    )
