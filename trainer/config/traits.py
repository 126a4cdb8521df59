"""What the rest of shardrun needs to know of each task, objective, backend and optimizer.

Other code asks these tables, and never tests a name. So a new task, objective or backend is one file and one
row here, and the job's schema, the planner and the messages follow from the row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

Offload = Literal["none", "optimizer", "all"]


@dataclass(frozen=True)
class TaskTraits:
    """What kind of model a task trains."""

    module: str
    """The file in `trainer/tasks/` that defines its `TASK`."""
    pipeline: str
    """The Hub's tag for such a model."""
    generates: bool = False
    """Whether it predicts by generating text, which `eval.hooks` can score."""
    causal: bool = False
    """Whether its model is a decoder, which allows chat templates, packing and shared prefixes."""
    encoder_decoder: bool = False
    """Whether its labels are a sequence of their own, which counts towards an example's length."""
    has_classes: bool = False
    """Whether its labels come from a fixed set, whose names are saved in the model's config."""
    tags_words: bool = False
    """Whether it has a label for each word of a text."""
    problems: Mapping[str, str] = field(default_factory=dict)
    """For a task that labels whole rows: the module to use in place of `module`, for each value of `data.problem`."""
    objective: str = "sft"
    """The objective of a job that names none."""
    has_own_head: bool = False
    """Whether a head of a fixed size replaces the LM head. An adapter is then exported with the model's config."""

    @property
    def defaults_to_lora(self) -> bool:
        return self.generates or self.causal


TASKS = {
    "causal-lm": TaskTraits("causal_lm", "text-generation", generates=True, causal=True),
    "seq2seq": TaskTraits("seq2seq", "text-generation", generates=True, encoder_decoder=True),
    "text-classification": TaskTraits(
        "text_classification",
        "text-classification",
        has_classes=True,
        problems={"multi-label": "multi_label", "regression": "regression"},
    ),
    "token-classification": TaskTraits(
        "token_classification", "token-classification", has_classes=True, tags_words=True
    ),
    "question-answering": TaskTraits("question_answering", "question-answering"),
    "reward-model": TaskTraits(
        "reward_model", "text-classification", causal=True, objective="bradley-terry", has_own_head=True
    ),
}


@dataclass(frozen=True)
class ObjectiveTraits:
    """Where an objective is defined, and what it can train."""

    module: str
    """The file in `trainer/objectives/` that defines its `OBJECTIVE`."""
    tasks: tuple[str, ...] = tuple(name for name, task in TASKS.items() if task.objective == "sft")
    options: Mapping[str, Any] = field(default_factory=dict)
    """The keys of the job's `objective` that it takes, each with its default or None."""
    rows: Literal["supervised", "ranked", "unpaired", "any"] = "supervised"
    """What a row holds: replies to imitate, ranked replies, one reply marked good or bad, or any of these."""
    learning_rates: tuple[float, float] = (2e-4, 2e-5)
    """The default learning rate with LoRA, and without."""
    dropout: bool = True
    """False if its loss compares log-probabilities, to which dropout would add noise."""
    trains_prompt: bool = False
    """Whether the prompt of a chosen reply has labels too."""
    uses_reference: bool = False
    """Whether it always needs a reference model's log-probabilities."""
    further_passes: int = 0
    """The number of extra forward passes over a step's tokens, besides those of training and of the reference."""
    least_batch_size: int = 1


def _for_language_models(module: str, options: Mapping[str, Any], **traits: Any) -> ObjectiveTraits:
    return ObjectiveTraits(module, ("causal-lm",), options, dropout=False, **traits)


OBJECTIVES = {
    "sft": ObjectiveTraits("cross_entropy"),
    "dpo": _for_language_models(
        "dpo",
        {"beta": 0.1, "loss": "sigmoid", "label_smoothing": 0.0, "sft_weight": 0.0, "reference": None},
        rows="ranked",
        learning_rates=(1e-5, 1e-6),
        uses_reference=True,
    ),
    "kto": _for_language_models(
        "kto",
        {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0, "reference": None},
        rows="unpaired",
        learning_rates=(1e-5, 1e-6),
        uses_reference=True,
        further_passes=2,  # The mismatched pairs, under the model and under the reference.
        least_batch_size=2,
    ),
    "orpo": _for_language_models(
        "orpo", {"beta": 0.1}, rows="ranked", learning_rates=(8e-5, 8e-6), trains_prompt=True
    ),
    "simpo": _for_language_models(
        "simpo", {"beta": 2.0, "gamma": 0.5}, rows="ranked", learning_rates=(1e-5, 1e-6)
    ),
    "distill": _for_language_models(
        "distill", {"teacher": None, "temperature": 1.0, "divergence": "forward", "sft_weight": 0.0}
    ),
    "bradley-terry": ObjectiveTraits(
        "bradley_terry", ("reward-model",), rows="ranked", learning_rates=(1e-4, 1e-5), dropout=False
    ),
}

OWN_OBJECTIVE = _for_language_models("user_function", {"reference": None, "mean_over": "groups"}, rows="any")
"""The traits of an objective that the job names as `module:function`."""


@dataclass(frozen=True)
class BackendTraits:
    """What a backend shards and can offload, from which the planner works out its memory and traffic."""

    module: str
    """The file in `trainer/backends/` that defines its `BACKEND`."""
    library: Literal["torch", "fsdp", "deepspeed"]
    """The library that holds the model's state, which also decides the kind of Accelerate config."""
    stage: int = 0
    """The ZeRO stage: 1 shards the optimizer state, 2 the gradients too, and 3 the weights too."""
    offloads: tuple[Offload, ...] = ("none",)
    one_process: bool = False

    @property
    def deepspeed(self) -> bool:
        return self.library == "deepspeed"

    @property
    def shards_optimizer(self) -> bool:
        return self.stage >= 1

    @property
    def shards_gradients(self) -> bool:
        return self.stage >= 2

    @property
    def shards_weights(self) -> bool:
        return self.stage >= 3


# Ordered by falling memory on each device, and so by rising communication.
BACKENDS = {
    "single": BackendTraits("single", "torch", one_process=True),
    "ddp": BackendTraits("ddp", "torch"),
    "zero1": BackendTraits("zero", "deepspeed", 1, ("none", "optimizer")),
    "zero2": BackendTraits("zero", "deepspeed", 2, ("none", "optimizer")),
    "fsdp": BackendTraits("fsdp", "fsdp", 3, ("none", "all")),
    "zero3": BackendTraits("zero", "deepspeed", 3, ("none", "optimizer", "all")),
}

LAYOUTS: list[tuple[str, Offload]] = [
    (name, offload)
    for offload in get_args(Offload)
    for name in BACKENDS
    if offload in BACKENDS[name].offloads
]
"""Every valid pair of backend and offload, from the most memory on a device to the least."""


@dataclass(frozen=True)
class OptimizerTraits:
    """The size of an optimizer's state, and where it can run."""

    state_bytes: float
    """Bytes of optimizer state per trainable parameter, in memory and in a checkpoint."""
    factored: bool = False
    """Whether its state is instead one fp32 number for each row and each column of a matrix."""
    shardable: bool = True
    """Whether it updates each element independently, so that sharding does not change its result."""
    needs_bitsandbytes: bool = False
    has_betas: bool = True
    """Whether it reads `train.betas`."""


OPTIMIZERS = {
    "adamw": OptimizerTraits(8),
    # Each of the two moments takes a byte per parameter, and an fp32 scale per block of 256.
    "adamw-8bit": OptimizerTraits(2 + 8 / 256, shardable=False, needs_bitsandbytes=True),
    "adafactor": OptimizerTraits(0, factored=True, shardable=False, has_betas=False),
    "sgd": OptimizerTraits(0, has_betas=False),
}

if TYPE_CHECKING:  # A type checker cannot follow a Literal that is built from a table.
    TaskName = str
    BackendName = str
    OptimizerName = str
    AutoOrBackend = str
else:
    TaskName, BackendName, OptimizerName = (Literal[*table] for table in (TASKS, BACKENDS, OPTIMIZERS))
    AutoOrBackend = Literal["auto", BackendName]
