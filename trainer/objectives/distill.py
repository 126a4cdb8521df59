"""Distillation (Hinton et al. 2015, arXiv:1503.02531): at each label, imitate a teacher's whole distribution.

With p and q the teacher's and the student's softmax at `temperature`, the loss is the mean over the labels of

    forward   KL(p, q) = sum of p (log p - log q)
    reverse   KL(q, p)                                  (Agarwal et al. 2023, arXiv:2306.13649)

plus `sft_weight` times the label's cross-entropy. As in TRL, it is not scaled by the temperature's square.
"""

from collections.abc import Sequence
from typing import Any

import torch

from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.data.examples import Group
from shardrun.trainer.model.forward.causal import CausalForward
from shardrun.trainer.model.forward.divergence import Distillation, Distilled
from shardrun.trainer.objectives.base import Loss, Objective, sum_by_group
from shardrun.trainer.objectives.passes import batcher_for


class DistillObjective(Objective):
    """Runs the teacher on each micro-batch, after the student. Neither model's full logits ever exist."""

    metric_names = ("divergence", "cross_entropy")

    def divisor(self, group: Group) -> float:
        return self.label_count(group)

    def loss(self, model: Any, inputs: Inputs, groups: Sequence[Group]) -> Loss:
        assert self.teacher and isinstance(self.forward, CausalForward)
        teachers_forward, options = self.teacher.forward, self.options
        assert isinstance(teachers_forward, CausalForward)
        distillation = Distillation(
            options["temperature"],
            options["divergence"] == "reverse",
            options["sft_weight"],
            self.backend.dtype,
        )
        student, training = self.forward.label_logits(model, inputs), torch.is_grad_enabled()

        def against_teacher(teacher: Any, its_inputs: Inputs) -> Distilled:
            # A sharded teacher's head is gathered only during its own pass.
            return distillation.run(student, teachers_forward.label_logits(teacher, its_inputs), training)

        found = self.teacher.backend.infer(against_teacher, batcher_for(self.teacher).collate(groups).inputs)
        per_example = found.per_label.new_zeros(sum(len(group.examples) for group in groups), 3)
        per_example.index_add_(0, student.owners, found.per_label)
        total, per_example = map(self.forward.context.summed, (found.total(student), per_example))
        loss, divergence, cross_entropy = (sum_by_group(column, groups) for column in per_example.T)
        return Loss(total, loss, {"divergence": divergence, "cross_entropy": cross_entropy})


OBJECTIVE = DistillObjective
