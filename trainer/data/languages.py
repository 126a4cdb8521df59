"""The language tags of multilingual translation models: mBART, NLLB and M2M100."""

import difflib
import re
from typing import Any

from shardrun.trainer.config.data import Data
from shardrun.trainer.data.readers.rows import column_key, listing
from shardrun.trainer.util.errors import UserError

_TAG = re.compile(r"([a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3})|__([a-z]{2,3})__")


def language_tags(tokenizer: Any) -> dict[str, int]:
    """Maps each language code, such as `de_DE`, `deu_Latn` or `de`, to its token id. Most tokenizers have none."""
    if not hasattr(tokenizer, "src_lang"):
        return {}
    tokens = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
    found = filter(None, map(_TAG.fullmatch, sorted(tokens)))
    return {tag[1] or tag[2]: tokenizer.convert_tokens_to_ids(tag[0]) for tag in found}


def code_for(name: str, tags: dict[str, int]) -> str | None:
    """The one code that a name such as `de` or `de-DE` stands for, or None."""
    wanted = column_key(name)
    matches = [code for code in tags if wanted in (code.casefold(), code.partition("_")[0])]
    return matches[0] if len(matches) == 1 else None


def _checked_code(key: str, name: str, tags: dict[str, int]) -> str:
    if not tags:
        raise UserError(
            f"data.{key} is for models with language tags, such as mBART. Use data.prefix instead."
        )
    if code := code_for(name, tags):
        return code
    alike = [code for code in tags if code.startswith(name[:2].lower())]
    alike = alike or difflib.get_close_matches(name, tags)
    raise UserError(
        f"data.{key}: the model has no language {name!r}. Use a code such as {listing(alike or tags, 6)}."
    )


def set_languages(tokenizer: Any, data: Data) -> dict[str, int]:
    """Sets the tokenizer's languages. Returns the options that make `generate` start in the target language."""
    tags = language_tags(tokenizer)
    if not tags and hasattr(tokenizer, "lang_token_to_id") and not tokenizer.tgt_lang:
        # M2M100's tokenizer cannot encode a target without a tag, and would decode an unlisted one as text.
        raise UserError(
            "The model's tokenizer does not list its language tags, such as __de__, as special tokens. "
            "Save the published model's tokenizer into the model's folder."
        )
    for key, attribute in (("source_language", "src_lang"), ("target_language", "tgt_lang")):
        if name := getattr(data, key):
            code = _checked_code(key, name, tags)
            setattr(tokenizer, attribute, code)
            tokenizer.init_kwargs[attribute] = code  # So that the export's tokenizer has it too.
    if not data.target_language:
        if tags and not tokenizer.tgt_lang:
            tokenizer.tgt_lang = tokenizer.src_lang
        return {}
    tag = tags[tokenizer.tgt_lang]
    # A tag that ends the labels, as in the first mBART, is what the decoder starts from.
    leads = tokenizer(text_target="")["input_ids"][0] == tag
    return {"forced_bos_token_id" if leads else "decoder_start_token_id": tag}
