"""Writes a model and rows for it: `python -m gpu_stages.inputs FOLDER CONFIG_JSON ROWS LENGTH...`.

FOLDER gets `model/` and, for each length, `rows-LENGTH.jsonl`. It appears only once it is whole.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch

from shardrun.launcher.diagnostics import synthetic


def write_inputs(folder: Path, config: dict[str, Any], rows: int, lengths: list[int]) -> None:
    partial = folder.with_name(f"{folder.name}.partial")
    synthetic.write_model(partial / "model", "llama", config, "cuda" if torch.cuda.is_available() else "cpu")
    for length in lengths:
        ids = synthetic.full_rows(rows, config["vocab_size"], length)
        synthetic.write_rows(partial / f"rows-{length}.jsonl", ids)
    partial.rename(folder)


if __name__ == "__main__":
    write_inputs(Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3]), list(map(int, sys.argv[4:])))
