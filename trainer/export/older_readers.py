"""Rewrites an export's config files so that Transformers 4.57, which many servers still use, reads them correctly.

Version 5 saves keys that version 4 refuses, or silently replaces with defaults: a model's `rope_theta` becomes 10,000.
Each key is put back as the published model has it, provided that the installed version still reads the same config.
"""

import copy
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.run.files import read_json, write_text

Values = dict[str, Any]
Change = tuple[tuple[str, ...], Any]
"""The path of a key in nested dicts, and its new value."""

_NOT_THE_EXPORTS = (
    "_name_or_path",
    "quantization_config",
    "transformers_version",
    "torch_dtype",
    "architectures",
    "model_type",
)
_TOKENIZER_SWITCHES = ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy")
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


log = logging.getLogger(__name__)


def _write(file: Path, values: Values) -> None:
    write_text(file, json.dumps(values, indent=2, ensure_ascii=False) + "\n")


def _old_spellings(saved: Values, published: Values, path: tuple[str, ...] = ()) -> Iterator[Change]:
    """Yields the changes that version 4 may need in a saved config, including its nested configs."""
    rope = dict(saved.get("rope_parameters") or {})
    old = {key: value for key, value in published.items() if key not in _NOT_THE_EXPORTS}
    # Without that key, each kind of layer has its own value, which only the published config has in the old form.
    if "rope_theta" in rope:
        old["rope_theta"] = rope.pop("rope_theta")
        old["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    for key, value in saved.items():
        if isinstance(value, dict) and key.endswith("_config"):
            inner = old.pop(key, None)
            yield from _old_spellings(value, inner if isinstance(inner, dict) else {}, (*path, key))
    yield from (
        ((*path, key), value) for key, value in old.items() if key not in saved or saved[key] != value
    )


def _changed(values: Values, change: Change) -> Values:
    (*parents, last), value = change
    holder = result = copy.deepcopy(values)
    for parent in parents:
        holder = holder[parent]
    holder[last] = value
    return result


def _covers(found: Values, wanted: Values) -> bool:
    """Whether `found` has every key and value of `wanted`. It may have extra keys, in nested configs too."""

    def agrees(key: str, value: Any) -> bool:
        if key.endswith("_config") and isinstance(value, dict) and isinstance(found[key], dict):
            return _covers(found[key], value)
        return found[key] == value

    return all(key in found and agrees(key, value) for key, value in wanted.items())


def _reads_alike(read: Callable[[], Values], wanted: Values) -> bool:
    try:
        found = read()
    except Exception as error:  # Transformers refuses a key with errors of many types.
        log.info("An older spelling is left out of the export: %s: %s", type(error).__name__, error)
        return False
    return _covers(found, wanted)


def _as_float(values: Values) -> Any:
    """Transformers saves an infinite number, such as Mamba's limit on its time step, as an object with one key."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values


def _rewrite_config(file: Path, spec: ModelSpec) -> None:
    values, published = read_json(file), read_json(spec.files.folder / "config.json")
    config = spec.config
    if values.get("model_type") == config.get_text_config().model_type != config.model_type:
        # The export is the language model alone, out of a multimodal checkpoint.
        config, published = config.get_text_config(), published.get("text_config", {})

    def read(values: Values) -> Values:
        return type(config).from_dict(json.loads(json.dumps(values), object_hook=_as_float)).to_dict()

    wanted = read(values)
    for change in _old_spellings(values, published):
        if _reads_alike(lambda: read(_changed(values, change)), wanted):  # noqa: B023 (it is called at once)
            values = _changed(values, change)
    _write(file, values)


def _rewrite_tokenizer_config(file: Path, spec: ModelSpec) -> None:
    def read() -> Values:
        loaded = AutoTokenizer.from_pretrained(file.parent, trust_remote_code=spec.settings.trust_remote_code)
        return {"whole": loaded.backend_tokenizer.to_str()}

    values, published = read_json(file), read_json(spec.files.tokenizer_folder / file.name)
    if values.get("tokenizer_class") == "TokenizersBackend":
        values["tokenizer_class"] = "PreTrainedTokenizerFast"
        values.setdefault("model_input_names", spec.tokenizer.hf.model_input_names)
    if isinstance(values.get("extra_special_tokens"), list):
        values["additional_special_tokens"] = values.pop("extra_special_tokens")
    if named := values.get("model_specific_special_tokens"):
        values["extra_special_tokens"] = named
    _write(file, values)
    # Version 4 builds parts of some tokenizers anew from these switches, whatever tokenizer.json says.
    switched = {key: value for key, value in values.items() if key not in _TOKENIZER_SWITCHES}
    switched |= {key: published[key] for key in _TOKENIZER_SWITCHES if key in published}
    if spec.tokenizer.hf.is_fast and switched != values:
        wanted = read()
        _write(file, switched)
        if not _reads_alike(read, wanted):
            _write(file, values)


def suit_older_readers(spec: ModelSpec, folder: Path) -> None:
    """Rewrites the config and the tokenizer's config in `folder`, and adds a SentencePiece model that the base has."""
    if (folder / "config.json").exists():
        _rewrite_config(folder / "config.json", spec)
    _rewrite_tokenizer_config(folder / "tokenizer_config.json", spec)
    for name in _SENTENCEPIECE_FILES:  # llama.cpp's converter reads it too.
        if (spec.files.folder / name).is_file() and not (folder / name).exists():
            shutil.copyfile(spec.files.folder / name, folder / name)
