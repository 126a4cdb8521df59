"""Times a one-step run of a tiny model against importing the libraries, and how soon each command prints.

python scripts/benchmarks/start.py [--repeats 3]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARDRUN = str(Path(sys.executable).with_name("shardrun"))
MAKE_INPUTS = (
    "from pathlib import Path; from support.tiny import make_model, write_chats; import sys; "
    "make_model(Path(sys.argv[1], 'model')); write_chats(Path(sys.argv[1], 'chats.jsonl'))"
)
JOB = ["--model", "model", "--data", "chats.jsonl", "output=run", "train.max_steps=1"]
OTHERS = (
    ["plan", *JOB],
    ["data", *JOB],
    ["eval", "run"],
    ["predict", "run", "the cat", "--max-new-tokens", "2"],
    ["export", "run", "--merge"],
    ["hardware"],
    ["hardware"],
)


def _children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def seconds(command: list[str], folder: str) -> tuple[float, float, float]:
    """Return the seconds to the command's first output and to its end, and the CPU seconds of all its processes."""
    started, used = time.perf_counter(), _children_cpu_seconds()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        assert child.stdout
        output = child.stdout.read(1)
        first = time.perf_counter() - started
        output += child.stdout.read()
    if child.returncode:
        sys.exit(output.decode())
    return first, time.perf_counter() - started, _children_cpu_seconds() - used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, ratios = parser.parse_args().repeats, []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-c", MAKE_INPUTS, folder], cwd=ROOT / "tests", check=True, capture_output=True
        )
        for _ in range(repeats):
            _, imports, imports_cpu = seconds(
                [sys.executable, "-c", "import torch, transformers, peft"], folder
            )
            first, whole, cpu = seconds([SHARDRUN, "train", *JOB, "--restart"], folder)
            ratios.append((whole / imports, cpu / imports_cpu))
            print(
                f"train: first output {first:.2f} s, {whole:.2f} s in all; the imports take {imports:.2f} s"
            )
        for name, each in zip(("time", "CPU time"), zip(*ratios, strict=True), strict=True):
            print(f"ratio of {name}: {statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})")
        for words in OTHERS:
            first, whole, _ = seconds([SHARDRUN, *words], folder)
            print(f"{words[0]}: first output {first:.2f} s, {whole:.2f} s in all")


if __name__ == "__main__":
    main()
