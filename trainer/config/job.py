"""The job's schema. Each key's docstring is its entry in the reference and in the JSON Schema."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from shardrun.trainer.config.job_values import (
    Amount,
    Auto,
    AutoCount,
    AutoFlag,
    Count,
    Duration,
    Fraction,
    MemoryLimit,
    Positive,
    Text,
    Texts,
    Whole,
    expect,
    listed,
    named,
)

TaskName = Literal[
    "causal-lm", "seq2seq", "text-classification", "token-classification", "question-answering"
]
BackendName = Literal["single", "ddp", "zero1", "zero2", "zero3", "fsdp"]
Offload = Literal["none", "optimizer", "all"]
Precision = Literal["bf16", "fp16", "fp32"]
Attention = Literal["flash", "sdpa", "eager"]
Role = Literal[
    "messages", "tools", "prompt", "response", "text", "text_pair", "label", "source", "target",
    "tokens", "tags", "question", "context", "answers",
]  # fmt: skip
Columns = dict[Role, Annotated[Text | list[Text], expect("a column's name or a list of them")]]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {
            key: value for key, value in values.items() if value is not None or key not in cls.model_fields
        }


class Model(Section):
    name: Text
    """A Hub id or a folder. An adapter's folder continues that adapter."""
    revision: Text | None = None
    """A branch, tag or commit. The run records the commit, so that a resume gets the same weights."""
    quantization: Literal["none", "8bit", "4bit"] = "none"
    """Holds the frozen weights in 8 bits, or in 4 (NF4, double quantization). Needs LoRA."""
    chat_template: Text | None = None
    """`chatml` (built in, with tools and reasoning), a file or a model id. Absent: the tokenizer's."""
    template_args: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    add_tokens: Texts = []
    """Tokens to add to the vocabulary. Their embeddings are trained, with LoRA too."""
    trust_remote_code: bool = False
    """Lets the model's repository run its own Python code."""
    config: dict[str, Any] = {}
    """Overrides of the model's `config.json`, such as dropout."""


class Lora(Section):
    r: Count = 16
    """The adapters' rank."""
    alpha: Positive = 32
    """The adapters' output is scaled by `alpha / r`."""
    dropout: Fraction = 0.0
    """Dropout on the adapters' input."""
    targets: Annotated[Text | list[Text], expect("all-linear or a list of module names")] = "all-linear"
    """`all-linear`, or the names of the modules to adapt."""
    bias: Literal["none", "all", "lora_only"] = "none"
    """Which of the model's biases are trained too."""
    modules_to_save: Texts = []
    """Modules that are trained in full beside the adapters."""


class Source(Section):
    path: Text
    """A file, glob, folder, `save_to_disk` folder or Hub id."""
    subset: Text | None = None
    """The Hub data set's configuration, or a workbook's sheet."""
    split: Text | None = None
    """The split of a Hub data set or a `save_to_disk` folder."""
    revision: Text | None = None
    """The Hub data set's branch, tag or commit."""
    columns: Columns = {}
    """As `data.columns`, for this source alone."""
    weight: Positive = 1.0
    """Passes over this source in each epoch; 0.5 draws a new random half each epoch."""


Sources = Annotated[
    list[Source], BeforeValidator(named("path"), json_schema_input_type=str | Source | list[str | Source])
]


class Data(Section):
    train: Annotated[Sources, Field(min_length=1)]
    """A source or a list of them."""
    eval: Sources = []
    """Scored while training. Absent: rows held out of `train`, at random."""
    test: Sources = []
    """Scored once, at the end."""
    eval_size: Annotated[Auto | Whole | Fraction, expect("auto, a number of rows or a fraction")] = "auto"
    """Rows or a fraction to hold out. `auto` is 5%, at most 1,000 rows; 0 is none."""
    columns: Columns = {}
    """Role to column or columns, where detection is not enough."""
    system: Text | None = None
    """A system prompt for rows that have none."""
    train_on: Literal["replies", "last", "all"] = "replies"
    """Which tokens of a chat are trained: every reply, the last one, or all."""
    max_length: AutoCount = "auto"
    """Tokens in an example. `auto` is the model's limit, at most 8,192, and 2,048 for plain text."""
    max_samples: Count | None = None
    """Trains on a random subset of this many rows."""
    shuffle: bool = True
    """A new random order each epoch; `false` keeps the file's order."""
    seed: Whole = 0
    """Seeds the hold-out and `max_samples`, so that runs of any `train.seed` compare."""
    labels: Texts = []
    """Classification and tagging: the label names, in order. Absent: those of the training data."""
    prefix: Text = ""
    """seq2seq: text put before each source, such as `summarize: `."""
    max_target_length: Count = 256
    """seq2seq: tokens in a target."""
    stride: Whole | None = None
    """Question answering and tagging: tokens that consecutive windows share."""


class Curriculum(Section):
    start: Annotated[int, Field(ge=2)]
    """The length limit at the first step."""
    steps: Count
    """Steps over which the limit grows to the longest example."""


class Train(Section):
    global_batch_size: Count = 16
    """Examples in each optimizer step, over all devices."""
    epochs: Positive = 1
    """Passes over the data. May be raised on a resume."""
    max_steps: Count | None = None
    """Wins over `epochs`. May be raised on a resume."""
    learning_rate: Amount | None = None
    """The peak rate. Absent: 2e-4 with LoRA, else 2e-5."""
    optimizer: Literal["adamw", "adamw-8bit", "adafactor", "sgd"] = "adamw"
    """`sgd` has no momentum. `adamw-8bit` and `adafactor` run on `single` and `ddp` only."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """Adam's decay rates."""
    weight_decay: Amount = 0.0
    """Never applied to biases and norms."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls after the warm-up."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.03
    """The share of the steps over which the rate rises."""
    warmup_steps: Whole | None = None
    """Wins over `warmup_ratio`."""
    max_grad_norm: Amount = 1.0
    """Gradients are clipped to this norm; 0 is no clipping."""
    seed: Whole = 42
    """Seeds the order of the examples, new weights and dropout."""
    length_curriculum: Curriculum | None = None
    """causal-lm: cuts examples to a growing limit, always keeping a label."""


class Hook(Section):
    model_config = ConfigDict(extra="allow")

    name: Text
    """`exact_match`, `bleu`, `rouge`, `pass@k`, `execution_accuracy`, or your own `module:function`."""
    pattern: Text | None = None
    """A regular expression that extracts the answer from the prediction and from the reference."""
    k: Annotated[list[Count], BeforeValidator(listed, json_schema_input_type=int | list[int])] = [1, 10]
    """pass@k: the values of k."""
    samples: Count | None = None
    """pass@k: generations for each row. Absent: the largest k."""
    temperature: Amount | None = None
    """pass@k: the sampling temperature."""
    timeout: Positive = 5.0
    """Seconds that one generated program may run."""


class Eval(Section):
    every: Annotated[Literal["auto", "epoch"] | Count, expect("auto, epoch or a number of steps")] = "auto"
    """Steps or `epoch`. `auto` is before training, at each epoch's end, and four times at least."""
    hooks: Annotated[
        list[Hook], BeforeValidator(named("name"), json_schema_input_type=str | list[str | Hook])
    ] = []
    """Scores of generated text: names, or a name with options."""
    allow_code_execution: bool = False
    """Lets hooks run the code that the model writes."""
    best: Text | None = None
    """A metric. Its best step is saved and becomes `final/`."""
    greater_is_better: bool | None = None
    """Absent: true, except for losses and perplexity."""
    max_new_tokens: Count = 128
    """Tokens in each generation."""
    num_beams: Count = 1
    """1 is greedy decoding."""


class Checkpoint(Section):
    every: Annotated[
        Literal["epoch"] | Count | Duration, expect("a number of steps, a duration such as 15m, or epoch")
    ] = "15m"
    """Steps, a duration or `epoch`. A run also saves when it is stopped and when it ends."""
    keep: Count = 2
    """How many of the newest checkpoints stay. The best one stays too."""


class Execution(Section):
    backend: Literal[Auto, BackendName] = "auto"
    """How the model is spread over the ranks."""
    processes_per_node: AutoCount = "auto"
    """One for each GPU. Without GPUs it is 1, and more gives CPU ranks."""
    nodes: AutoCount = "auto"
    """Machines."""
    offload: Literal[Auto, Offload] = "auto"
    """What is kept in host memory: the optimizer's state, or the weights too."""
    precision: Literal[Auto, Precision] = "auto"
    """The type that the model computes in. Trained weights are always fp32."""
    tf32: AutoFlag = "auto"
    """Lets fp32 matrix products use tensor cores."""
    attention: Literal[Auto, Attention] = "auto"
    """The attention kernel."""
    gradient_checkpointing: AutoFlag = "auto"
    """Recomputes activations to save memory. `auto` does so for as many layers as memory requires."""
    micro_batch_tokens: AutoCount = "auto"
    """Tokens in one forward pass on one device. A longer example runs alone."""
    share_prefix: AutoFlag = "auto"
    """Computes once the tokens that a micro-batch's examples all start with."""
    compile: bool = False
    """Compiles the model's layers with `torch.compile`."""
    data_workers: Annotated[Auto | Whole, expect("auto or a whole number")] = "auto"
    """Workers that prepare data. 0 does it in the main thread."""
    memory_limit: MemoryLimit = None
    """For each device, a fraction or a size. On a CPU, each rank's resident memory."""
    host_memory_limit: MemoryLimit = None
    """For all the ranks of a node together, a fraction or a size."""
    deepspeed_config: Text | None = None
    """Your own DeepSpeed file. Its `auto` values are filled in."""
    hang_timeout: Duration = "10m"
    """A rank that makes no progress for this long ends the run, with its stack shown."""


class Slurm(Section):
    partition: Text | None = None
    """Absent: the cluster's default."""
    account: Text | None = None
    """The account to charge."""
    qos: Text | None = None
    """The quality of service."""
    constraint: Text | None = None
    """Node features, as `sbatch --constraint` takes them."""
    time: Text | None = None
    """The limit of one allocation, as Slurm writes it (`4:00:00`). Absent: the partition's."""
    gpus: Whole | None = None
    """GPUs over all nodes. Absent: the planner picks."""
    warning: Annotated[Auto | Count | Duration, expect("auto, seconds or a duration such as 5m")] = "auto"
    """How long before the time limit the run saves and requeues itself."""
    container: Text | None = None
    """An Apptainer image (`.sif`), or an image for Pyxis."""
    setup: Texts = []
    """Shell lines that run first, such as `module load cuda`."""
    sbatch: dict[str, Annotated[bool | Text, expect("a text, a number, true or false")]] = {}
    """Any other `#SBATCH` option, by its long name."""


class Export(Section):
    merge: bool = False
    """Merges the adapter into the base weights in `final/`."""
    hub: Text | None = None
    """A Hub repository to push `final/` to."""
    private: bool = True
    """Whether a new Hub repository is private."""


class Job(Section):
    task: TaskName = "causal-lm"
    """What the model learns to do."""
    output: Text = ""
    """The run folder. Absent: `runs/train_<task>_<hash of the keys that a resume may not change>`."""
    name: Text = ""
    """For Slurm and trackers. Absent: the output folder's name."""
    model: Model
    lora: Lora | None = None
    """Settings, `true` or `false`. Absent: on for causal-lm and seq2seq, else off."""
    data: Data
    train: Train = Train()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    execution: Execution = Execution()
    slurm: Slurm = Slurm()
    export: Export = Export()
    report_to: Annotated[
        list[Literal["tensorboard", "wandb", "mlflow"]],
        BeforeValidator(listed, json_schema_input_type=str | list[str]),
    ] = []
    """Trackers: `tensorboard`, `wandb`, `mlflow`."""

    @model_validator(mode="before")
    @classmethod
    def _lora_switch(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        lora = values.get("lora")
        if lora is None:
            lora = (values.get("task") or "causal-lm") in ("causal-lm", "seq2seq")
        if isinstance(lora, bool):
            lora = {} if lora else None
        return {**values, "lora": lora}

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.model.quantization != "none" and self.lora is None:
            raise ValueError(
                "model.quantization freezes the weights, so it needs an adapter. Set lora=true, "
                "or model.quantization=none"
            )
        if self.train.length_curriculum and self.task != "causal-lm":
            raise ValueError(f"train.length_curriculum is for causal-lm, not {self.task}. Remove it")
        if self.eval.best and not self.data.eval and self.data.eval_size == 0:
            raise ValueError("eval.best needs rows to score. Set data.eval, or data.eval_size above 0")
        return self

    @property
    def learning_rate(self) -> float:
        if self.train.learning_rate is not None:
            return self.train.learning_rate
        return 2e-4 if self.lora else 2e-5

    def to_dict(self) -> dict[str, Any]:
        """The job as plain values, which validate to the same job."""
        values = self.model_dump(mode="json")
        values["lora"] = values["lora"] or False
        values["train"]["learning_rate"] = self.learning_rate
        return values

    def updated(self, changes: dict[str, Any]) -> "Job":
        """A copy with some dotted keys set."""
        values = self.to_dict()
        for key, value in changes.items():
            set_dotted(values, key, value)
        return Job.model_validate(values)


def set_dotted(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        if not isinstance(values.get(parent), dict):
            # `data.train: file` with `data.train.weight=2` keeps the file as the source's path.
            old = values.get(parent)
            old = old[0] if isinstance(old, list) and len(old) == 1 else old
            values[parent] = {"path": old} if isinstance(old, str) else old if isinstance(old, dict) else {}
        values = values[parent]
    values[last] = value
