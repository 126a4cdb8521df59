"""The ZeRO presets: one file for each stage, and one to lay over it for each kind of offload."""

import json
from importlib.resources import files
from typing import Any


def _read(name: str) -> dict[str, Any]:
    return json.loads(files(__name__).joinpath(f"{name}.json").read_text())


def preset(backend: str, offload: str) -> dict[str, Any]:
    config = _read(backend)
    if offload != "none":
        config["zero_optimization"] |= _read(f"offload_{offload}")["zero_optimization"]
    return config
