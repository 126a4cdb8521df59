"""Measures the time that one rank spends on batching a step, in growing clusters with four examples per rank.

    python scripts/benchmarks/batching.py [--ranks 32 256 1024] [--length 1024]

It runs the real loader as one rank of the cluster, and so leaves out the two small collectives of a step.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from shardrun.trainer.batching.batcher import Batcher
from shardrun.trainer.batching.loader import StepLoader
from shardrun.trainer.batching.sampler import Sampler
from shardrun.trainer.resolving.job import resolve

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.loading import loaded
from support.runs import tiny_job
from support.tiny import make_model, write_rows

EXAMPLES_PER_RANK, STEPS, PREFIX = 4, 20, 64


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[32, 256, 1024])
    parser.add_argument("--length", type=int, default=1024, help="The examples' mean number of tokens.")
    arguments = parser.parse_args()
    random, longest = np.random.RandomState(0), 2 * arguments.length
    lengths = random.randint(2, longest - 2 * PREFIX, EXAMPLES_PER_RANK * max(arguments.ranks))
    rows = [{"input_ids": [7] * PREFIX + random.randint(400, size=length).tolist()} for length in lengths]
    with tempfile.TemporaryDirectory() as scratch:
        folder, os.environ["SHARDRUN_CACHE"] = Path(scratch), scratch
        model = make_model(folder / "model", max_position_embeddings=longest)
        keys = {"data__max_length": longest, "train__max_steps": STEPS, "execution__share_prefix": True}
        job = tiny_job(model, write_rows(folder / "rows.jsonl", rows), folder / "run", **keys)
        split, (objective, _) = resolve(job).data.train, loaded(job)
        print("| ranks | examples a step | median ms | slowest ms |\n|--:|--:|--:|--:|")
        for world_size in arguments.ranks:
            job = job.updated({"train.global_batch_size": EXAMPLES_PER_RANK * world_size})
            ranks: Any = SimpleNamespace(
                rank=world_size - 1, world_size=world_size, device=torch.device("cpu")
            )
            batcher = Batcher(objective.forward, objective.batcher.dummy_group, ranks, in_lockstep=False)
            loader, times = StepLoader(job.train, split, Sampler(job, split), batcher, prefetch=False), []
            for step in range(1, STEPS + 1):
                began, batch = time.perf_counter(), loader.load(step, 2 * longest)
                loader.rebalance(batch, batch.groups, batch.budget)
                times.append(1000 * (time.perf_counter() - began))
            cells = f"{job.train.global_batch_size:,} | {statistics.median(times):.1f} | {max(times):.1f}"
            print(f"| {world_size:,} | {cells} |")


if __name__ == "__main__":
    main()
