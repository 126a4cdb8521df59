"""What an export says about its training: the job without what is private, and the runs that came before it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from shardrun.trainer.config.job import Hook
from shardrun.trainer.config.model_files import ModelFiles
from shardrun.trainer.config.objective import ObjectiveSettings
from shardrun.trainer.run.files import read_json, write_json
from shardrun.trainer.util.file_names import TRAINING_CONFIG

LINEAGE_FILE = "lineage.json"
_PRIVATE_SECTIONS = ("slurm", "output")
_PATH_KEYS = (
    "name",
    "base",
    "path",
    "chat_template",
    "deepspeed_config",
    "reference",
    "teacher",
    "objective",
)
# These hold the user's own names and texts, which a model needs as they are.
_TEXT_KEYS = ("template_args", "columns")


def public_name(name: str) -> str:
    """Cuts a local path down to its last part."""
    return Path(name).name if Path(name).is_absolute() else name


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping) and key not in _TEXT_KEYS:
        return {name: _without_paths(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_paths(inner, key) for inner in value]
    return public_name(value) if isinstance(value, str) and key in _PATH_KEYS else value


def _without_own_texts(options: Any, known: Mapping[str, Any]) -> Any:
    """Drops the options for the user's own function unless they are numbers, since a text may be a path or a token."""
    if not isinstance(options, Mapping):
        return options
    return {key: value for key, value in options.items() if key in known or isinstance(value, int | float)}


def shareable(job: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a job's values without `slurm`, `output`, local paths, or the text options of the user's functions."""
    values = {key: value for key, value in job.items() if key not in _PRIVATE_SECTIONS}
    if "objective" in values:
        values["objective"] = _without_own_texts(values["objective"], ObjectiveSettings.model_fields)
    if hooks := values.get("eval", {}).get("hooks"):
        values["eval"] = values["eval"] | {"hooks": [_without_own_texts(h, Hook.model_fields) for h in hooks]}
    return _without_paths(values)


class Ancestor(BaseModel):
    """An earlier run that trained this model. For an adapter from another tool, only the names are known."""

    name: str
    model: str | None = None
    """What that run began from."""
    objective: str | None = None
    data: list[str] = []
    steps: int | None = None


def read_lineage(folder: Path) -> list[Ancestor]:
    """Reads the runs that came before an export, oldest first. The file may be a stranger's, so it is validated."""
    with suppress(ValidationError):
        return TypeAdapter(list[Ancestor]).validate_python(read_json(folder / LINEAGE_FILE).get("runs", []))
    return []


def write_lineage(folder: Path, ancestors: list[Ancestor]) -> None:
    if ancestors:
        write_json(folder / LINEAGE_FILE, {"runs": [ancestor.model_dump() for ancestor in ancestors]})


def _run_of(folder: Path) -> Ancestor | None:
    with suppress(ValidationError, LookupError, TypeError, AttributeError):
        job = shareable(read_json(folder / TRAINING_CONFIG))
        objective = job.get("objective", "sft")
        return Ancestor(
            name=job["name"],
            model=job["model"]["name"],
            objective=objective if isinstance(objective, str) else objective["name"],
            data=[source["path"] for source in job["data"]["train"]],
            steps=read_json(folder / "metrics.json").get("step"),
        )
    return None


def lineage(files: ModelFiles, name: str) -> list[Ancestor]:
    """The runs that made the model with these files, oldest first. `name` is what the job calls it."""
    adapter = files.unmerged().adapter
    folder = adapter or files.folder
    earlier, last = read_lineage(folder), _run_of(folder)
    if adapter and not earlier:  # Only the adapter's own file can list what lies beneath it too.
        earlier = lineage(ModelFiles(files.name, files.revision, files.folder), files.name)
        last = last or Ancestor(name=public_name(name), model=public_name(files.name))
    return [*earlier, last] if last else earlier
