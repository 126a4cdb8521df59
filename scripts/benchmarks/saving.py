"""How long a checkpoint of 1 GB stalls two ranks, and how much host memory the export of a 1.1B model takes.

    python scripts/benchmarks/saving.py [CASE ...]

A case is a backend, or `export`. The models have random weights, and are built in a temporary folder, whose disk is
the one that is measured.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from shardrun.trainer.run.folder import RunFolder

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.tiny import make_model, write_rows

BACKENDS = ("ddp", "zero2", "zero3", "fsdp")
SAVES, STEPS_BETWEEN = 3, 4
SHARDRUN = [sys.executable, "-m", "shardrun.launcher"]
GIB = 2**30


def llama(folder: Path, width: int, layers: int, vocabulary: int) -> Path:
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 4, "head_dim": 64}
    if not folder.exists():
        make_model(folder, vocab_size=vocabulary, initializer_range=0.02, **sizes, **heads)
    return folder


def train(model: Path, output: Path, *words: str) -> RunFolder:
    rows = write_rows(
        output.with_name("rows.jsonl"), [{"input_ids": list(range(at, at + 64))} for at in range(8)]
    )
    keys = [f"output={output}", "data.eval_size=0", "train.global_batch_size=2", "execution.precision=fp32"]
    command = [*SHARDRUN, "train", "--model", str(model), "--data", str(rows), *keys, *words]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode not in (0, 3):
        raise SystemExit(done.stderr[-2000:])
    return RunFolder(output)


def time_saves(folder: Path, backend: str) -> None:
    run = train(
        llama(folder / "small", 768, 12, 8192), folder / backend, "lora=false", f"execution.backend={backend}",
        "execution.processes_per_node=2", f"checkpoint.every={STEPS_BETWEEN}", "checkpoint.keep=1",
        f"train.max_steps={(SAVES + 1) * STEPS_BETWEEN}",
    )  # fmt: skip
    saves = run.events("save")[:SAVES]  # Training always waits for the last.
    size = sum(file.stat().st_size for file in run.checkpoints.glob("step-*/*"))
    blocked = [save["blocked_seconds"] for save in saves]
    steps = [step["seconds"] for step in run.events("step")]
    cells = [
        f"{size / 1e9:.2f} GB",
        ", ".join(f"{seconds:.2f}" for seconds in blocked),
        ", ".join(f"{save['seconds']:.2f}" for save in saves),
        f"{statistics.median(steps[STEPS_BETWEEN::STEPS_BETWEEN]):.2f}",
        f"{statistics.median(steps[STEPS_BETWEEN - 1 :: STEPS_BETWEEN]):.2f}",
    ]
    print(f"| {backend} | {' | '.join(cells)} |", flush=True)


def measure_export(folder: Path) -> None:
    model = llama(folder / "large", 2048, 22, 32000)
    run = train(model, folder / "adapter", "export.merge=true", "train.max_steps=2", "--stop-at-step", "1")
    process = psutil.Popen([*SHARDRUN, "export", str(run.path), "--merge"], stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit("The export failed.")
    files = list(run.path.glob("exports/*/*.safetensors"))
    planned = run.read_plan().export_host_bytes
    print(
        f"\nMerging into {sum(file.stat().st_size for file in files) / GIB:.2f} GiB in {len(files)} files took "
        f"{peak / GIB:.2f} GiB of private memory; the plan says {planned / GIB:.2f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", default=[*BACKENDS, "export"])
    cases = parser.parse_args().cases
    if unknown := set(cases) - {*BACKENDS, "export"}:
        parser.error(f"no such case: {min(unknown)}")
    print("| backend | checkpoint | blocked s | whole save s | step after a save s | step before one s |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDRUN_CACHE"] = str(Path(scratch) / "cache")
        for case in cases:
            if case == "export":
                measure_export(Path(scratch))
            else:
                time_saves(Path(scratch), case)


if __name__ == "__main__":
    main()
