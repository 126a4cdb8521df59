#!/usr/bin/env python
"""Time and peak memory of preparing chats, at each size: first from the file, then from the cache.

python scripts/benchmarks/data.py --rows 100000 1000000
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

WORDS = [
    "the",
    "of",
    "and",
    "to",
    "water",
    "name",
    "river",
    "small",
    "large",
    "year",
    "world",
    "city",
    "time",
]
MEMORY_LIMIT_BYTES = 2 * 10**9
# CPU time for each row may be this much higher at the largest size than at the smallest, for noise.
GROWTH_ALLOWANCE = 1.25


def write_chats(path: Path, rows: int, as_array: bool) -> None:
    draw = random.Random(0)
    with path.open("w") as stream:
        stream.write("[" if as_array else "")
        for row in range(rows):
            question, answer = (" ".join(draw.choices(WORDS, k=draw.randint(3, 12))) for _ in range(2))
            messages = [
                {"role": "user", "content": f"{row} {question}"},
                {"role": "assistant", "content": answer},
            ]
            if as_array and row > 0:
                stream.write(",")
            stream.write(json.dumps({"messages": messages}) + ("" if as_array else "\n"))
        stream.write("]" if as_array else "")


def prepare(model: str, path: str) -> None:
    from shardrun.trainer.config.job_file import load_job
    from shardrun.trainer.data.prepare.splits import prepare_data
    from shardrun.trainer.resolving.spec import model_spec, row_encoder

    job = load_job(model=model, data=path)
    encoder = row_encoder(job, model_spec(job))
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    data = prepare_data(job, encoder)
    seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[:4]) - cpu_start
    print(
        json.dumps({"seconds": seconds, "cpu_seconds": cpu_seconds, "tokens": int(data.train.lengths.sum())})
    )


def memory_bytes(process: psutil.Process) -> int:
    """Return the memory of the process and its workers together, counting each shared page once."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = member.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
    return total


def measure(model: str, path: Path, cache: Path) -> dict[str, float]:
    start, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, __file__, "--model", model, "--prepare", str(path)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env={**os.environ, "SHARDRUN_CACHE": str(cache)}
    ) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            peak_bytes = max(peak_bytes, memory_bytes(process))
            time.sleep(0.5)
        output = child.communicate()[0]
    if child.returncode:
        sys.exit(f"Preparing {path} failed.")
    return {**json.loads(output.splitlines()[-1]), "whole": time.perf_counter() - start, "peak": peak_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use"
    )
    parser.add_argument("--array", action="store_true", help="write one JSON array instead of JSON lines")
    parser.add_argument("--prepare", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.prepare:
        prepare(options.model, options.prepare)
        return
    print(
        "| rows | file | tokens | preparing | CPU for each row | peak memory | from the cache | whole second start |"
    )
    print("|---" * 8 + "|")
    rates, peaks = [], []
    for rows in sorted(options.rows):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / ("chats.json" if options.array else "chats.jsonl")
            write_chats(path, rows, options.array)
            first, second = (measure(options.model, path, Path(folder) / "cache") for _ in range(2))
            rates.append(first["cpu_seconds"] / rows)
            peaks.append(first["peak"])
            print(
                f"| {rows:,} | {path.stat().st_size / 1e6:.0f} MB | {first['tokens']:,} | {first['seconds']:.0f} s "
                f"| {rates[-1] * 1e6:.0f} µs | {first['peak'] / 1e9:.2f} GB | {second['seconds'] * 1e3:.0f} ms "
                f"| {second['whole']:.0f} s |",
                flush=True,
            )
    if max(peaks) > MEMORY_LIMIT_BYTES or rates[-1] > GROWTH_ALLOWANCE * rates[0]:
        sys.exit("Memory passed 2 GB, or time grew faster than the rows.")


if __name__ == "__main__":
    main()
