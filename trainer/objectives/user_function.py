"""The user's own objective: a function of one group's per-token log-probabilities, named as `module:function`.

It is called as `function(log_probs, row=..., reference=..., **options)`, with `row` and `reference` only if it has
those parameters. It returns the group's loss, or that and a dict of metrics. It sees one group at a time, so its
result cannot depend on the plan.
"""

import inspect
import traceback
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.batching.lazy_groups import with_extras
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.examples import IGNORED, Extras, Group
from shardrun.trainer.objectives.base import Loss, Objective
from shardrun.trainer.run.events import STEP_FIELDS
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.user_code import load_objective_function

_TAKEN_NAMES = STEP_FIELDS | {"examples", "stop", "save", "logits", "per_group"}


class UserFunction:
    """Calls the job's function on a group, and turns whatever goes wrong in it into a `UserError`."""

    def __init__(self, job: Job) -> None:
        self._name, self._function = job.objective.name, load_objective_function(job.objective.name)
        self._parameters = inspect.signature(self._function).parameters
        own = job.objective.traits.options
        self._options = {key: value for key, value in job.objective.options.items() if key not in own}
        self.takes_reference = "reference" in self._parameters
        if job.objective.reference and not self.takes_reference:
            raise self.fault("has no parameter `reference`, so objective.reference would not be used")

    def fault(self, what: str) -> UserError:
        return UserError(f"The objective {self._name} {what}. Fix it, or the job's `objective`.")

    def _scalar(self, value: Any, like: Tensor, what: str) -> Tensor:
        if not isinstance(value, int | float | Tensor) or torch.as_tensor(value).numel() != 1:
            shown = f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.40}"
            raise self.fault(f"should give one number as {what}, not {shown}")
        return torch.as_tensor(value).to(like).reshape(())

    def __call__(self, log_probs: list[Tensor], group: Group) -> tuple[Tensor, dict[str, Tensor]]:
        """The group's loss and metrics, each a scalar. `log_probs` has one (labels,) for each example."""
        like = log_probs[0]
        offered = {
            "row": group.columns["row"],
            "reference": like.new_tensor(group.extras.reference or [0.0] * len(log_probs)),
        }
        given = {name: value for name, value in offered.items() if name in self._parameters}
        try:
            result = self._function(log_probs, **given, **self._options)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            own = traceback.extract_tb(error.__traceback__)[1:2]
            line = f" in line {own[0].lineno}" if own else ""
            raise self.fault(
                f"failed{line} on the row {str(offered['row'])[:120]} ({type(error).__name__}: {error})"
            ) from None
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, Mapping):
            raise self.fault("should return its loss, or its loss and a dict of metrics")
        named = {str(name): self._scalar(value, like, f"its {name!r}") for name, value in metrics.items()}
        return self._scalar(loss, like, "its loss"), named


class UserObjective(Objective):
    """The sum of the function's losses, over the step's groups or its labels as `objective.mean_over` says."""

    @cached_property
    def _function(self) -> UserFunction:
        return UserFunction(self.job)

    @classmethod
    def needs_reference(cls, job: Job) -> bool:
        return UserFunction(job).takes_reference

    @classmethod
    def metrics_for(cls, job: Job, sample: Group) -> tuple[str, ...]:
        """Tries the function on made-up log-probabilities of the sample's shape. Raises `UserError` if it is unfit."""
        function = UserFunction(job)
        counts = [int((example.labels[1:] != IGNORED).sum()) for example in sample.examples]
        with torch.enable_grad():
            loss, metrics = function(
                [torch.full((count,), -1.0, requires_grad=True) for count in counts], sample
            )
        if not loss.requires_grad:
            raise function.fault("gives a loss without a gradient; compute it from `log_probs` with torch")
        if taken := _TAKEN_NAMES.intersection(metrics):
            raise function.fault(f"has a metric named {min(taken)!r}, which is taken")
        return tuple(metrics)

    def divisor(self, group: Group) -> float:
        by_labels = self.options["mean_over"] == "labels"
        return self.label_count(group) if by_labels else 1

    def prepare(self, groups: Sequence[Group], budget: int) -> Sequence[Group]:
        return with_extras(groups, lambda group: Extras(self.reference_of(group)))

    def loss(self, model: Any, inputs: Inputs, groups: Sequence[Group]) -> Loss:
        found = self.forward.log_probs(model, inputs)
        counts = [self.forward.label_count(example) for group in groups for example in group.examples]
        of_examples = iter(found.values[found.owners.argsort(stable=True)].split(counts))
        rows = []
        for group in groups:
            log_probs = [next(of_examples) for _ in group.examples]
            # Every group's loss must reach the model, even if the function gives it a constant.
            zero = 0 * log_probs[0].sum()
            loss, metrics = zero, dict.fromkeys(self.metric_names, zero)
            if "row" in group.columns:  # A dummy group has none.
                with torch.autocast(zero.device.type, enabled=False):
                    loss, metrics = self._function(log_probs, group)
            if metrics.keys() != set(self.metric_names):
                raise self._function.fault(
                    f"must give the same metrics for every row: {list(self.metric_names)}"
                )
            rows.append(torch.stack([loss + zero, *(metrics[name].detach() for name in self.metric_names)]))
        losses, *columns = torch.stack(rows).T
        return Loss.of(losses, **dict(zip(self.metric_names, columns, strict=True)))


OBJECTIVE = UserObjective
