"""A rank's share of a step on a cluster: it costs what it does on 32 ranks, and the shares still add up."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shardrun.trainer.batching.balancing import POOL_RANKS
from shardrun.trainer.batching.batcher import Batcher
from shardrun.trainer.batching.lazy_groups import with_extras
from shardrun.trainer.batching.loader import StepLoader
from shardrun.trainer.batching.sampler import Sampler
from shardrun.trainer.data.examples import Extras
from shardrun.trainer.resolving.job import resolve
from support.loading import loaded
from support.runs import tiny_job
from support.tiny import write_rows

EXAMPLES, BUDGET = 4096, 128


@pytest.fixture(scope="module")
def step_of(tiny_llama, tmp_path_factory):
    """Gives the first step as one rank of a world sees it, with the `extras` that an objective adds."""
    folder, random = tmp_path_factory.mktemp("many"), np.random.RandomState(0)
    lengths = random.lognormal(3, 0.6, EXAMPLES).astype(int).clip(3, 100)
    rows = [{"input_ids": random.randint(400, size=length).tolist()} for length in lengths]
    data = write_rows(folder / "rows.jsonl", rows)
    job = tiny_job(tiny_llama, data, folder / "run", train__global_batch_size=EXAMPLES)
    split, (objective, _) = resolve(job).data.train, loaded(job)

    def step(rank, world_size):
        ranks = SimpleNamespace(rank=rank, world_size=world_size, device=torch.device("cpu"))
        batcher = Batcher(objective.forward, objective.batcher.dummy_group, ranks, in_lockstep=False)
        loader = StepLoader(job.train, split, Sampler(job, split), batcher, prefetch=False)
        batch = loader.load(1, BUDGET)
        prepared = with_extras(batch.groups, lambda group: Extras(baseline=group.index))
        return batch, loader.rebalance(batch, prepared, BUDGET)

    return step


def test_a_rank_of_1024_reads_only_its_pools_groups(step_of):
    loaded_batch, batch = step_of(1000, 1024)
    own = [group for micro in batch.micro_batches for group in micro.groups]
    assert len(loaded_batch.groups.known) == POOL_RANKS * EXAMPLES // 1024
    assert len(batch.groups.known) == len(own) > 0
    assert all(group.extras == Extras(baseline=group.index) for group in own)


def test_every_group_goes_to_one_rank_and_unequal_pools_get_equal_work(step_of):
    shares = [step_of(rank, 70)[1].micro_batches for rank in range(70)]
    indices = [group.index for share in shares for micro in share for group in micro.groups]
    assert sorted(indices) == list(range(EXAMPLES))
    tokens = [sum(micro.computed_tokens for micro in share) for share in shares]
    assert max(tokens) < 1.03 * np.mean(tokens)
