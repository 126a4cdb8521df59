"""`Task`, which each task's module defines."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.data.row_encoder import RowEncoder
from shardrun.trainer.evaluation.predictor import Predictor
from shardrun.trainer.model.forward.base import Forward
from shardrun.trainer.model.spec import ModelSpec


@dataclass(frozen=True)
class Task:
    """The parts that make up a task. The job's `objective` supplies the loss."""

    auto_class: str
    """The name of the Transformers class that loads the model, such as `AutoModelForCausalLM`."""
    peft_type: str
    """PEFT's `task_type`."""
    encoder: type[RowEncoder]
    forward: type[Forward]
    predictor: type[Predictor]
    config_values: Mapping[str, Any] = field(default_factory=dict)
    """Set in the model's config before it is loaded."""
    check_model: Callable[[ModelSpec], None] | None = None
    """Raises `UserError` for a model that cannot do the task, if loading it would not give a clear error."""
    resolve_keys: Callable[[Job, ModelSpec], dict[str, Any]] | None = None
    """Decides the job's `auto` keys of `data` from its rows. Returns their values by dotted key."""
    by_rows: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The fields to replace for an objective that reads another kind of rows, by `ObjectiveTraits.rows`."""
