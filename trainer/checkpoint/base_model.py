"""Identifying the model that a run began from, so that its checkpoints are never put on top of another.

A model on the Hub is identified by its commit. A folder is identified by its config, its own code and the
checksums of its weights, which are read once and then remembered until a file is modified.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from shardrun.trainer.config.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles, weight_files
from shardrun.trainer.run.cache import remembered_checksum
from shardrun.trainer.run.checksums import checksum, map_files
from shardrun.trainer.run.files import read_json
from shardrun.trainer.run.migrations import comparable_checksums
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.file_names import TRAINING_CONFIG
from shardrun.trainer.util.user_code import source_checksum

if TYPE_CHECKING:
    from shardrun.trainer.distributed.ranks import Ranks

_ADAPTER = "adapter/"
_COMMIT = "commit"
_CODE = "code/"
_OVERRIDES = _ADAPTER + "overrides"
# Keys that say where a config came from, or what is cached, and nothing about what the model computes.
_INCIDENTAL_KEYS = (
    "_name_or_path", "transformers_version", "use_cache", "peft_version", "base_model_name_or_path", "revision",
)  # fmt: skip


def _content(path: Path) -> str:
    if path.suffix == ".json":
        values = {key: value for key, value in read_json(path).items() if key not in _INCIDENTAL_KEYS}
        return checksum(json.dumps(values, sort_keys=True).encode())
    try:
        return source_checksum(path) if path.suffix == ".py" else remembered_checksum(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give a complete model.") from None


def _remote_code(folder: Path) -> set[Path]:
    """Returns the Python files that the config's `auto_map` names, and the files that they import from the folder."""
    classes = read_json(folder / "config.json").get("auto_map")
    names = [name for name in classes.values() if isinstance(name, str)] if isinstance(classes, dict) else []
    modules = {file for name in names if (file := folder / f"{name.rpartition('.')[0]}.py").is_file()}
    if not modules:
        return set()
    from transformers.dynamic_module_utils import get_relative_import_files

    return modules | {Path(file) for module in modules for file in get_relative_import_files(module)}


def fingerprint(files: ModelFiles, ranks: Ranks | None = None) -> dict[str, str]:
    """Returns the checksums of the base model and any adapter, by file name. With `ranks` it is a collective."""
    found, paths = {}, {}
    if files.revision:
        found[_COMMIT] = files.revision
    else:
        paths = {name: files.folder / name for name in ("config.json", *weight_files(files.folder))}
        paths |= {_CODE + file.name: file for file in sorted(_remote_code(files.folder))}
    if files.adapter:
        paths |= {_ADAPTER + name: files.adapter / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
    if files.overrides:
        found[_OVERRIDES] = checksum(json.dumps(files.overrides, sort_keys=True).encode())
    mine = list(paths)[ranks.rank :: ranks.world_size] if ranks else list(paths)
    share = dict(zip(mine, map_files(_content, (paths[name] for name in mine)), strict=True))
    for part in ranks.all_gather(share) if ranks else [share]:
        found |= part
    return found


def without_adapter(parts: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in parts.items() if not name.startswith(_ADAPTER)}


def changed_names(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the names whose checksums differ. If either side has no checksums at all, nothing is compared."""
    if not then or not now:
        return []
    now = comparable_checksums(now, then)
    return sorted(name for name in {*then, *now} if then.get(name) != now.get(name))


def describe_change(
    changed: list[str], then: Mapping[str, str], now: Mapping[str, str], files: ModelFiles | None
) -> str:
    """Says in a clause how two fingerprints differ, given their `changed_names`."""
    name = changed[0]
    if files is None:
        return f"{name} has changed"
    if _COMMIT in changed:
        return f"{files.name} was at commit {then.get(_COMMIT)}, and is now at {now.get(_COMMIT)}"
    if files.adapter and name == _OVERRIDES:
        return f"the model.config in {files.adapter / TRAINING_CONFIG} has changed"
    if files.adapter and name.startswith(_ADAPTER):
        return f"{files.adapter / name.removeprefix(_ADAPTER)} has changed"
    return f"{files.folder / name.removeprefix(_CODE)} {'has changed' if name in now else 'is missing'}"
