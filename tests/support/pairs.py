"""A pairwise objective that uses all of the interface: groups of two, a statistic of the whole step, a metric."""

from dataclasses import replace
from functools import partial

from torch.nn.functional import softplus

from shardrun.trainer.data.causal.encoder import CausalEncoder
from shardrun.trainer.data.examples import IGNORED, Extras
from shardrun.trainer.data.row_encoder import EncodedRow
from shardrun.trainer.objectives import cross_entropy
from shardrun.trainer.objectives.base import Loss, Objective
from shardrun.trainer.tasks import causal_lm

BETA = 0.1


def worse(input_ids, labels):
    """The ids and labels of a pair's other side: the same prompt, and the reply without its last token, reversed."""
    start = next(at for at, label in enumerate(labels) if label != IGNORED)
    reply = list(input_ids[start:-1])[::-1]
    return [*input_ids[:start], *reply], [IGNORED] * start + reply


class PairEncoder(CausalEncoder):
    def settings(self):
        return super().settings() | {"pairs": True}

    def encode(self, record, label_ids, scored):
        (first,) = super().encode(record, label_ids, scored).examples
        ids, labels = worse(first.input_ids, first.labels)
        second = replace(first, input_ids=ids, labels=labels, label_count=len(ids) - labels.count(IGNORED))
        return EncodedRow([first, second], one_group=True)


class MarginObjective(Objective):
    """softplus(-BETA * (margin - the step's mean margin)), where a margin is a difference of log-probabilities."""

    metric_names = ("margin",)
    dummy_examples = 2

    def divisor(self, group):
        return 1

    def _margins(self, model, inputs):
        sums = self.forward.log_probs(model, inputs).per_example()
        return sums[0::2] - sums[1::2]

    def prepare(self, groups, budget):
        total = 0.0
        for batch in self.batcher.micro_batches(groups, budget):
            total += float(self.backend.infer(self._margins, batch.inputs).sum()) * (not batch.is_dummy)
        baseline = self.backend.ranks.all_reduce({"total": total})["total"] / len(groups)
        return list(map(partial(replace, extras=Extras(baseline=baseline)), groups))

    def loss(self, model, inputs, groups):
        margins = self._margins(model, inputs)
        baselines = margins.new_tensor([group.extras.baseline for group in groups])
        return Loss.of(softplus(-BETA * (margins - baselines)), margin=margins)


def train_on_pairs():
    """A `before` of `runs.start`. The job names the built-in task and objective, whose places these take."""
    causal_lm.TASK = replace(causal_lm.TASK, encoder=PairEncoder)
    cross_entropy.OBJECTIVE = MarginObjective
