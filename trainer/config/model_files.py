"""Finding a model's files, on disk or on the Hub, before any weights are read."""

import difflib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from shardrun.trainer.config.job import Job, Model
from shardrun.trainer.util.errors import UserError, first_line, one_line
from shardrun.trainer.util.file_names import STARTING_MODEL, TRAINING_CONFIG

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGED_BASE = "merged_base"
"""The subfolder of `starting_model/` that holds the adapter's base, if an earlier run merged it for `lora.fresh`."""
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
_BESIDE_THE_TOKENIZER = (
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "*chat_templates/*",
)
_OTHER_FORMATS = ["onnx/*", "original/*", "coreml/*", "runs/*", "consolidated*"]


@dataclass(frozen=True)
class ModelFiles:
    """Where the files of a job's model are: those of the base model, and of the adapter if it names one."""

    name: str
    """The Hub id or folder of the base model."""
    revision: str | None
    """The commit, for a model on the Hub."""
    folder: Path
    """The folder with the base model's config and tokenizer and, after `fetch_weights`, its weights."""
    adapter: Path | None = None
    """The folder of the adapter that is continued."""
    job_revision: str | None = None
    """The commit of `model.name` itself, which differs from `revision` for an adapter."""
    to_merge: Path | None = None
    """Under `lora.fresh`, the folder of the adapter that the run has yet to merge into the base."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """The `model.config` that the adapter was trained with."""
    begun: bool = False
    """Whether a run has already trained from these files. Such a run may resume even if a new one would be refused."""

    @property
    def tokenizer_folder(self) -> Path:
        adapter = self.adapter or self.to_merge
        return adapter if adapter and (adapter / "tokenizer_config.json").exists() else self.folder

    def with_overrides(self, own: dict[str, Any]) -> dict[str, Any]:
        """Returns all overrides of the model's config: the adapter's, with the job's `own` applied on top."""
        values = self.overrides | own
        for key in self.overrides.keys() & own.keys():
            are_dicts = isinstance(own[key], dict) and isinstance(self.overrides[key], dict)
            if key.endswith("_config") and are_dicts:
                values[key] = self.overrides[key] | own[key]
        return values

    def unmerged(self) -> "ModelFiles":
        """Returns the files as if `lora.fresh` were off, so that the adapter in `to_merge` is the `adapter`."""
        return replace(self, adapter=self.adapter or self.to_merge, to_merge=None)

    def adapter_config(self) -> dict[str, Any]:
        return _read_object(self.adapter / ADAPTER_CONFIG) if self.adapter else {}


def _read_object(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {getattr(error, 'strerror', error)}. Restore it.") from None
    if not isinstance(values, dict):
        raise UserError(f"{file} does not hold a JSON object. Restore it.")
    return values


def tokenizer_files(folder: Path) -> list[Path]:
    """The files in a model's folder that define its tokenizer, sorted. Empty if it has none."""
    return sorted({path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()})


def text_files(folder: Path) -> list[Path]:
    """Returns the files in a model's folder that decide how text is tokenized: the tokenizer and the chat templates."""
    others = (path for pattern in _BESIDE_THE_TOKENIZER for path in folder.glob(pattern) if path.is_file())
    return sorted({*tokenizer_files(folder), *others})


def class_names(id2label: Mapping[str, str]) -> list[str]:
    """The names in a config file's `id2label`, in the order of their ids."""
    return [id2label[key] for key in sorted(id2label, key=int)]


def trained_with(folder: Path) -> dict[str, Any]:
    """Returns the `model` section of the job that made the export in `folder`, or {} if shardrun did not make it."""
    file = folder / TRAINING_CONFIG
    section = _read_object(file).get("model") if file.is_file() else None
    return section if isinstance(section, dict) else {}


def outage(error: BaseException | None) -> str | None:
    """Describe the Hub's rate limit or server error, if one caused `error`. Both are temporary. Otherwise None."""
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        if status == 429:
            return "the Hub is limiting requests (status 429), which it does sooner without HF_TOKEN"
        if status >= 500:
            return f"the Hub is failing (status {status})"
        error = error.__cause__
    return None


def _refuse_if_outage(name: str, error: Exception) -> None:
    if cause := outage(error):
        raise UserError(
            f"The model {name} could not be fetched: {cause}. Try again later; what was downloaded is kept."
        ) from None


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Turn the Hub client's errors about the model `name` into a `UserError` with a remedy."""
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"The model {name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then set HF_TOKEN to a token of that account."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"The model {name} has no such revision. Check model.revision.") from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        _refuse_if_outage(name, error)
        raise UserError(
            f"The model {name} is not in the cache, and the Hub did not give it. Check model.name and "
            "the network, set HF_TOKEN if it is gated or private, or give a folder."
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        _refuse_if_outage(name, error)
        raise UserError(
            f"The model {name} is neither a folder nor a model that the Hub lets us read. "
            "Check model.name; for a private or gated model, set HF_TOKEN."
        ) from None


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    shown = not are_progress_bars_disabled()
    if shown:
        disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            enable_progress_bars()


def _small_files(name: str, revision: str | None) -> tuple[Path, str | None]:
    """Fetch a model's config and tokenizer. Returns their folder, and the commit for a model on the Hub."""
    if Path(name).is_dir():
        return Path(name), None
    if Path(name).is_absolute():
        raise UserError(f"model.name: {name} is not a folder. Give the folder that holds config.json.")
    with hub_errors(name):
        try:
            # Unlike a snapshot, one file reports a gated model as gated, and needs no network once cached.
            folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        except errors.EntryNotFoundError as error:
            # Only the cache can help during an outage, and it may hold an adapter.
            if not isinstance(try_to_load_from_cache(name, ADAPTER_CONFIG, revision=revision), str):
                _refuse_if_outage(name, error)
            folder = Path(hf_hub_download(name, ADAPTER_CONFIG, revision=revision)).parent
        # A run records the commit only after fetching these files, so a resume needs no network.
        if not any(folder.glob("tokenizer*.json")) or revision != folder.name:
            with _without_progress_bars():
                _snapshot(name, folder.name, _SMALL_FILES)
    return folder, folder.name


def _snapshot(name: str, commit: str | None, patterns: list[str]) -> None:
    snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS)


def is_held_by_a_run(base: str) -> bool:
    """Whether an adapter's base is a model that `lora.fresh` merged, which exists only inside a run folder."""
    start = Path(base).as_posix().removesuffix(f"/{MERGED_BASE}")
    return Path(base).is_absolute() and start.endswith(f"/{STARTING_MODEL}")


def held_base(run: Path) -> Path | None:
    """Returns the merged base model that a run folder holds for its adapter, or None."""
    start = run / STARTING_MODEL
    folder = start / MERGED_BASE if (start / ADAPTER_CONFIG).exists() else start
    return folder if (folder / "config.json").is_file() else None


def _recorded_base(folder: Path, adapter: dict[str, Any]) -> str | None:
    """Returns the base that an adapter names. A base inside the adapter's run folder is found even if the run moved."""
    base = adapter.get("base_model_name_or_path")
    if base and is_held_by_a_run(base) and folder.name in ("final", STARTING_MODEL):
        return str(held_base(folder.parent) or base)
    return base


def find_model(model: Model) -> ModelFiles:
    """Locate the model, downloading its config, its tokenizer and any adapter, but not the base weights."""
    folder, commit = _small_files(model.name, model.revision)
    if (folder / ADAPTER_CONFIG).exists():
        adapter = _read_object(folder / ADAPTER_CONFIG)
        if commit:
            with hub_errors(model.name):
                _snapshot(model.name, commit, [ADAPTER_WEIGHTS])
        base = model.base or _recorded_base(folder, adapter)
        if not base:
            raise UserError(f"{folder / ADAPTER_CONFIG} names no base model. Set model.base.")
        try:
            base_folder, base_commit = _small_files(base, None if model.base else adapter.get("revision"))
        except UserError as error:
            cause = str(error).replace("model.name", "model.base")
            raise UserError(f"{model.name} is an adapter of {base}. {cause}") from None
        if not (base_folder / "config.json").exists():
            raise UserError(
                f"{base}, the base of {model.name}, has no config.json. Set model.base to a full model."
            )
        overrides = trained_with(folder).get("config")
        inherited = overrides if isinstance(overrides, dict) else {}
        return ModelFiles(base, base_commit, base_folder, folder, commit, overrides=inherited)
    if model.base:
        raise UserError(f"model.base is for an adapter's folder, and {model.name} is not one. Remove it.")
    if not (folder / "config.json").exists():
        inner = f" Did you mean {folder / 'final'}?" if (folder / "final").is_dir() else ""
        raise UserError(f"model.name: {folder} has no config.json, so it is not a model's folder.{inner}")
    return ModelFiles(model.name, commit, folder, job_revision=commit)


def weight_files(folder: Path) -> list[str]:
    """Return the names of the weight files that Transformers would load. Empty if any of them is missing."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{single}.index.json"
        sharded = index.exists() and not (folder / single).exists()
        parts = sorted(set(_read_object(index).get("weight_map", {}).values())) if sharded else [single]
        if parts and all((folder / part).exists() for part in parts):
            return parts
    return []


def has_weights(folder: Path) -> bool:
    return bool(weight_files(folder))


def fetch_weights(files: ModelFiles) -> None:
    """Download the base model's weights unless they are there, as safetensors if the repository has them."""
    if files.revision and not has_weights(files.folder):
        with hub_errors(files.name):
            listed = HfApi().list_repo_files(files.name, revision=files.revision)
            safe = any(name.startswith("model") and name.endswith(".safetensors") for name in listed)
            _snapshot(files.name, files.revision, ["model*.safetensors" if safe else "pytorch_model*.bin"])
    if not has_weights(files.folder):
        raise UserError(f"{files.name} has no weights (model.safetensors). Give a complete model.")


def load_config(job: Job, files: ModelFiles) -> Any:
    """Load the model's Transformers config, with the overrides of its adapter and of `model.config` applied."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=job.model.trust_remote_code)
    except (ValueError, OSError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{files.name} runs its own code. If you trust it, set model.trust_remote_code=true."
            ) from None
        raise UserError(f"Cannot read the config of {files.name}: {first_line(error)}.") from None
    _override(config, files.with_overrides(job.model.config), "model.config")
    return config


def _override(config: Any, values: dict[str, Any], prefix: str) -> None:
    for key, value in values.items():
        if not hasattr(config, key):
            nearest = difflib.get_close_matches(key, list(config.to_dict()), n=1)
            advice = f"Did you mean {nearest[0]}?" if nearest else "Remove it."
            raise UserError(f"{prefix}.{key} is not a key of this model's config. {advice}")
        if isinstance(value, dict) and hasattr(getattr(config, key), "to_dict"):
            _override(getattr(config, key), value, f"{prefix}.{key}")
        else:
            _set(config, key, value, prefix)


def _set(config: Any, key: str, value: Any, prefix: str) -> None:
    old = getattr(config, key)
    if isinstance(old, int | float) and not isinstance(value, int | float | None):
        raise UserError(f"{prefix}.{key} should be like the model's own {old!r}, not {value!r}. Change it.")
    try:
        setattr(config, key, float(value) if isinstance(old, float) and isinstance(value, int) else value)
    except (errors.StrictDataclassError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{prefix}.{key} cannot be {value!r} ({one_line(error)}). Change it.") from None
