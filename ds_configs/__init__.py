"""DeepSpeed's ZeRO presets: one JSON file for each stage, and one for each kind of offload to merge into it.

`trainer.config.deepspeed_file` fills in their "auto" values from the job and the plan.
"""

import json
from importlib.resources import files
from typing import Any


def _read(name: str) -> dict[str, Any]:
    return json.loads(files(__name__).joinpath(f"{name}.json").read_text())


def preset(backend: str, offload: str) -> dict[str, Any]:
    """Return the DeepSpeed config for a backend such as `zero2`, with the given offload merged in."""
    config = _read(backend)
    if offload != "none":
        config["zero_optimization"] |= _read(f"offload_{offload}")["zero_optimization"]
    return config
