"""Summing up prepared data for the planner."""

import numpy as np

from shardrun.trainer.config.job import Job
from shardrun.trainer.data.examples import DataFacts, PreparedData
from shardrun.trainer.data.order import Order, examples_per_epoch
from shardrun.trainer.data.prefixes import group_by_prefix, needed_tokens

_SAMPLED_EXAMPLES = 512


def _sharing(job: Job, data: PreparedData) -> tuple[float, int]:
    """Tokens saved for each example, and the longest shared prefix, over the first steps."""
    order = Order(job, data.train)
    steps = min(order.steps_per_epoch, max(1, _SAMPLED_EXAMPLES // job.train.global_batch_size))
    groups = [
        group
        for step in range(1, steps + 1)
        for group in group_by_prefix([needed_tokens(data.train[index]) for index in order.indices(step)])
    ]
    saved = sum(group.prefix * (len(group.members) - 1) for group in groups)
    return saved / sum(len(group.members) for group in groups), max(group.prefix for group in groups)


def data_facts(job: Job, data: PreparedData) -> DataFacts:
    train = data.train
    weights = np.asarray(train.source_weights)[train.sources]
    saved, longest_prefix = _sharing(job, data) if job.task == "causal-lm" else (0.0, 0)
    return DataFacts(
        examples_per_epoch=examples_per_epoch(train),
        mean_length=float(np.average(train.lengths, weights=weights)),
        longest=max(int(split.lengths.max()) for split in (train, data.eval, data.test) if split),
        label_share=float((train.label_counts @ weights) / (train.lengths @ weights)),
        shared_prefix=saved,
        longest_target=int(train.label_counts.max()) if job.task == "seq2seq" else 0,
        longest_prefix=longest_prefix,
    )
