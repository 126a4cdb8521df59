"""Finding a model's files, on disk or on the Hub, before any weights are read."""

import difflib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job, Model

_ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_OTHER_FORMATS = ["onnx/*", "original/*", "coreml/*", "runs/*", "consolidated*"]


@dataclass(frozen=True)
class ModelFiles:
    name: str
    """The Hub id or folder of the base model."""
    revision: str | None
    """The commit, for a model on the Hub."""
    folder: Path
    """Holds the base model's config and tokenizer; its weights too after `fetch_weights`."""
    adapter: Path | None = None
    """The folder of the adapter that is continued."""
    job_revision: str | None = None
    """The commit of `model.name` itself, which differs from `revision` for an adapter."""

    @property
    def tokenizer_folder(self) -> Path:
        if self.adapter and (self.adapter / "tokenizer_config.json").exists():
            return self.adapter
        return self.folder

    def adapter_config(self) -> dict[str, Any]:
        return json.loads((self.adapter / _ADAPTER_CONFIG).read_text()) if self.adapter else {}


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"The model {name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then set HF_TOKEN to a token of that account."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"The model {name} has no such revision. Check model.revision.") from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        raise UserError(
            f"The model {name} is not in the cache, and the Hub did not give it. Check model.name and "
            "the network, set HF_TOKEN if it is gated or private, or give a folder."
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError):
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
    if Path(name).is_dir():
        return Path(name), None
    if Path(name).is_absolute():
        raise UserError(f"model.name: {name} is not a folder. Give the folder that holds config.json.")
    with hub_errors(name):
        try:
            # Unlike a snapshot, one file reports a gated model as gated, and needs no network once cached.
            folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        except errors.EntryNotFoundError:
            folder = Path(hf_hub_download(name, _ADAPTER_CONFIG, revision=revision)).parent
        # A run has recorded the commit, after fetching these.
        if not any(folder.glob("tokenizer*.json")) or revision != folder.name:
            with _without_progress_bars():
                _snapshot(name, folder.name, _SMALL_FILES)
    return folder, folder.name


def _snapshot(name: str, commit: str | None, patterns: list[str]) -> None:
    snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS)


def find_model(model: Model) -> ModelFiles:
    """Fetches the config and the tokenizer, and no weights."""
    folder, commit = _small_files(model.name, model.revision)
    if (folder / _ADAPTER_CONFIG).exists():
        adapter = json.loads((folder / _ADAPTER_CONFIG).read_text())
        if commit:
            with hub_errors(model.name):
                _snapshot(model.name, commit, ["adapter_model.safetensors"])
        base = adapter.get("base_model_name_or_path")
        if not base:
            raise UserError(f"{folder / _ADAPTER_CONFIG} names no base model. Set base_model_name_or_path.")
        base_folder, base_commit = _small_files(base, adapter.get("revision"))
        return ModelFiles(base, base_commit, base_folder, folder, commit)
    if not (folder / "config.json").exists():
        inner = f" Did you mean {folder / 'final'}?" if (folder / "final").is_dir() else ""
        raise UserError(f"model.name: {folder} has no config.json, so it is not a model's folder.{inner}")
    return ModelFiles(model.name, commit, folder, job_revision=commit)


def has_weights(folder: Path) -> bool:
    for single in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{single}.index.json"
        parts = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {single}
        if all((folder / part).exists() for part in parts):
            return True
    return False


def fetch_weights(files: ModelFiles) -> None:
    if files.revision and not has_weights(files.folder):
        with hub_errors(files.name):
            listed = HfApi().list_repo_files(files.name, revision=files.revision)
            safe = any(name.startswith("model") and name.endswith(".safetensors") for name in listed)
            _snapshot(files.name, files.revision, ["model*.safetensors" if safe else "pytorch_model*.bin"])
    if not has_weights(files.folder):
        raise UserError(f"{files.name} has no weights (model.safetensors). Give a complete model.")


def load_config(job: Job, files: ModelFiles) -> Any:
    """The model's config with the job's overrides."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=job.model.trust_remote_code)
    except (ValueError, OSError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{files.name} runs its own code. If you trust it, set model.trust_remote_code=true."
            ) from None
        raise UserError(f"Cannot read the config of {files.name}: {str(error).splitlines()[0]}") from None
    _override(config, job.model.config, "model.config")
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
            as_float = isinstance(getattr(config, key), float) and isinstance(value, int)
            setattr(config, key, float(value) if as_float else value)
