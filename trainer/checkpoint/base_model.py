"""Identifying the model that a run began from, so that its checkpoints are never put on top of another.

A model on the Hub is identified by its commit. A folder is identified by its config and the checksums of its
weights, which are read once and then remembered until a file is modified.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.model_files import ModelFiles, weight_files
from shardrun.trainer.run.cache import remembered_checksum
from shardrun.trainer.run.checksums import checksum, map_files
from shardrun.trainer.run.files import read_json

if TYPE_CHECKING:
    from shardrun.trainer.distributed.ranks import Ranks

_ADAPTER = "adapter/"
_COMMIT = "commit"
# Keys that say where a config came from, or what is cached, and nothing about what the model computes.
_INCIDENTAL_KEYS = (
    "_name_or_path", "transformers_version", "use_cache", "peft_version", "base_model_name_or_path", "revision",
)  # fmt: skip


def _content(path: Path) -> str:
    if path.suffix == ".json":
        values = {key: value for key, value in read_json(path).items() if key not in _INCIDENTAL_KEYS}
        return checksum(json.dumps(values, sort_keys=True).encode())
    try:
        return remembered_checksum(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give a complete model.") from None


def fingerprint(files: ModelFiles, ranks: Ranks | None = None) -> dict[str, str]:
    """Returns what identifies the model, and the adapter that is continued, by file name.

    With `ranks` it is a collective, in which they share out the reading.
    """
    found, paths = {}, {}
    if files.revision:
        found[_COMMIT] = files.revision
    else:
        paths = {name: files.folder / name for name in ("config.json", *weight_files(files.folder))}
    if files.adapter:
        paths |= {
            _ADAPTER + name: files.adapter / name
            for name in ("adapter_config.json", "adapter_model.safetensors")
        }
    mine = list(paths)[ranks.rank :: ranks.world_size] if ranks else list(paths)
    share = dict(zip(mine, map_files(_content, (paths[name] for name in mine)), strict=True))
    for part in ranks.all_gather(share) if ranks else [share]:
        found |= part
    return found


def without_adapter(parts: Mapping[str, str]) -> dict[str, str]:
    """Returns the part of a fingerprint that is the pretrained model's."""
    return {name: value for name, value in parts.items() if not name.startswith(_ADAPTER)}


def check_same_model(
    trained: Path, then: Mapping[str, str], now: Mapping[str, str], files: ModelFiles
) -> None:
    """Raises `UserError` if the fingerprint that a checkpoint or an export recorded differs from the model's.

    One from before fingerprints recorded none, and passes.
    """
    changed = sorted(name for name in {*then, *now} if then.get(name) != now.get(name))
    if not then or not changed:
        return
    name = changed[0]
    if _COMMIT in changed:
        what = f"{files.name} was at commit {then.get(_COMMIT)}, and is now at {now.get(_COMMIT)}"
    elif files.adapter and name.startswith(_ADAPTER):
        what = f"{files.adapter / name.removeprefix(_ADAPTER)} has changed"
    else:
        what = f"{files.folder / name} {'has changed' if name in now else 'is missing'}"
    raise UserError(
        f"The base model is not the one that {trained} was trained from: {what}. "
        "Restore it or, to train on this one, set another `output` or pass --restart."
    )
