"""shardrun at its defaults against TRL and the Hugging Face Trainer, on the same token ids, in alternating runs.

    scripts/setup benchmark
    python scripts/benchmarks/speed.py DATA_FOLDER [CASE ...] [--repeats 3] [--search]

DATA_FOLDER holds chat/dolly-train.json, chat/long-system-prompt.jsonl, classification/banking77-train.csv and
preference/openai-preferred-output.jsonl.
On a GPU, or with --no-hub, the decoder is built from a config, with a tokenizer learned from the data.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardrun.launcher.runs.restarting import clear_run
from shardrun.trainer.batching.sampler import Sampler
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.data.examples import IGNORED, Example, read_group
from shardrun.trainer.model.kernels.cpu_matmul import matmul
from shardrun.trainer.resolving.job import resolve
from shardrun.trainer.run.folder import RunFolder

CUDA = torch.cuda.is_available()
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOLLY, LONG = "chat/dolly-train.json", "chat/long-system-prompt.jsonl"
HYBRID = "qwen3_5_text"
"""No published model of this type is small enough for a CPU, so one with random weights is built."""
SHORT_PAIR = 512
"""The most tokens in either side of a pair that the `dpo` case takes."""


def batches_of(size: int, **more: Any) -> dict[str, Any]:
    return {"per_device_train_batch_size": size, "gradient_checkpointing": False, **more}


GROUPED = {"train_sampling_strategy": "group_by_length"}
TRIED = {
    "batch 1": batches_of(1),
    "batch 2, grouped by length": batches_of(2, **GROUPED),
    "batch 4, grouped by length": batches_of(4, **GROUPED),
    "batch 4, padding-free": batches_of(4, padding_free=True),
    "batch 16, grouped by length": batches_of(16, **GROUPED),
    "batch 16, padding-free": batches_of(16, padding_free=True),
}
# TRL's DPO can neither group by length nor run padding-free.
TRIED_ON_PAIRS = {f"batch {size}": batches_of(size) for size in ((1, 2, 4, 8) if CUDA else (1, 2))}
# On a CPU, padding costs more than small batches do. On a GPU the search always runs.
BEST_ON_A_CPU = "batch 1"


@dataclass(frozen=True)
class Case:
    file: str
    rows: int
    rivals: dict[str, tuple[str, dict[str, Any]]]
    keys: dict[str, Any] = field(default_factory=dict)
    model: str = DECODER


BEST = ("trl", TRIED[BEST_ON_A_CPU])
CASES = {
    "dolly": Case(DOLLY, 32, {"TRL at its best": BEST, "TRL's defaults": ("trl", {})}),
    "long-prompt": Case(LONG, 16, {"TRL at its best": BEST}),
    # Without the limit, a padded batch of this file needs over 24 GB.
    "padded": Case(
        DOLLY, 32, {"Trainer, padded batches of 8": ("trainer", batches_of(8))}, {"data.max_length": 512}
    ),
    "full": Case(DOLLY, 16, {"Trainer at its best": ("trainer", batches_of(1))}, {"lora": False}),
    "banking77": Case(
        "classification/banking77-train.csv",
        800,
        {"Trainer at its best": ("trainer", batches_of(16, **GROUPED))},
        {"task": "text-classification"},
        "distilbert/distilbert-base-uncased",
    ),
    "dpo": Case(
        "preference/openai-preferred-output.jsonl",
        8,
        {"TRL at its best": BEST},
        {"objective": "dpo", "train.global_batch_size": 8},
    ),
    "hybrid": Case(DOLLY, 16, {"TRL at its best": BEST}, model=HYBRID),
    "two-ranks": Case(
        DOLLY, 32, {"one rank of one thread": ("shardrun", {})}, {"execution.processes_per_node": 2}
    ),
}


class Timing(NamedTuple):
    seconds: float
    first_loss: float
    peak_bytes: int
    flops: float = 0.0
    chosen_log_prob: float | None = None
    """The first step's value. DPO's first loss is log 2 on any tokens, so the libraries are compared on this."""


def run(command: list[str], variables: dict[str, str]) -> tuple[str, int]:
    """Run a command, and return its output and the peak resident memory of its largest process."""
    environment = os.environ | variables
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        _, status, usage = os.wait4(
            subprocess.Popen(command, stdout=output, stderr=errors, env=environment).pid, 0
        )
        output.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(
                f"{errors.read()[-2000:]}\nIt ended with status {os.waitstatus_to_exitcode(status)}."
            )
        return output.read(), usage.ru_maxrss * 1024


def time_shardrun(job: Job, threads: int | None) -> Timing:
    folder = RunFolder.of(job)
    clear_run(folder)
    folder.write_job(job)
    # One process needs no launcher, whose start is not part of a step's time.
    alone = job.execution.processes_per_node in ("auto", 1)
    entry = ["shardrun.trainer"] if alone else ["shardrun.launcher", "train"]
    variables = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    # A cache left by an earlier run would spare this one the reference's pass.
    with tempfile.TemporaryDirectory() as cache:
        _, peak = run(
            [sys.executable, "-m", *entry, str(folder.job_file)], variables | {"SHARDRUN_CACHE": cache}
        )
    reference = [stage for stage in folder.events("stage") if stage["name"] == "reference"]
    steps, plan = folder.events("step"), folder.read_plan()
    assert plan is not None
    flops = plan.flops_per_token * sum(step["computed_tokens"] for step in steps)
    return Timing(
        sum(event["seconds"] for event in steps + reference),
        steps[0]["loss"],
        steps[-1]["peak_memory"] if CUDA else peak,
        flops,
        steps[0].get("chosen_log_prob"),
    )


def time_rival(spec: dict[str, Any], library: str, settings: dict[str, Any]) -> Timing:
    script = Path(__file__).with_name("rival.py")
    command = [sys.executable, str(script), json.dumps(spec | {"library": library, "settings": settings})]
    # shardrun's ranks put tensors on huge pages, so a tuned rival does too.
    output, peak = run(command, {"THP_MEM_ALLOC_ENABLE": "1"} if settings else {})
    result = json.loads(output.splitlines()[-1])
    peak = result["peak_bytes"] if CUDA else peak
    return Timing(sum(result["step_seconds"]), result["first_loss"], peak, 0.0, result["chosen_log_prob"])


def matmul_rate() -> float:
    """Return the best FLOP/s of a large matmul."""
    size, device, dtype = (8192, "cuda", torch.bfloat16) if CUDA else (2048, "cpu", torch.float32)
    matrix, best = torch.randn(size, size, device=device, dtype=dtype), 0.0
    for _ in range(10):
        began = time.perf_counter()
        matmul(matrix, matrix)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best


def from_config(model_type: str, folder: Path, data: Path) -> str:
    """Build a model with random weights. A Llama has Llama-3.2-1B's shape on a GPU, and SmolLM2-135M's on a CPU."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
    from support.tiny import make_model, make_tokenizer

    shape = (2048, 8192, 16, 32, 8, 128256) if CUDA else (576, 1536, 30, 9, 3, 49152)
    sizes = {"head_dim": 64, "tie_word_embeddings": True, "initializer_range": 0.02}
    if model_type == HYBRID:  # 122M parameters, in 9 gated delta layers and 3 of attention.
        shape = (768, 2048, 12, 12, 4, 49152)
        sizes |= {"linear_num_key_heads": 6, "linear_num_value_heads": 12}
        sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    )
    tokenizer = make_tokenizer(corpus=[(data / name).read_text() for name in (DOLLY, LONG)], vocab_size=16000)
    return str(
        make_model(
            folder, model_type, tokenizer=tokenizer, **sizes, **dict(zip(names.split(), shape, strict=True))
        )
    )


def short_pairs(job: Job, count: int) -> list[dict[str, list[int]]]:
    """Return the token ids of the job's first `count` pairs whose sides have at most `SHORT_PAIR` tokens."""
    split, rows = resolve(job).data.train, []
    for index in range(len(split.group_starts) - 1):
        chosen, rejected = (needed_ids(example) for example in read_group(split, index).examples)
        if (
            len(rows) < count
            and max(len(chosen[0] + chosen[1]), len(rejected[0] + rejected[1])) <= SHORT_PAIR
        ):
            rows.append({"prompt_ids": chosen[0], "chosen_ids": chosen[1], "rejected_ids": rejected[1]})
    return rows


def needed_ids(example: Example) -> tuple[list[int], list[int]]:
    """Return the token ids of the example's prompt and of its reply."""
    labelled = (example.labels != IGNORED).nonzero()[0]
    start, end = labelled[0], labelled[-1] + 1
    return example.input_ids[:start].tolist(), example.input_ids[start:end].tolist()


def prepare(case: Case, model: str, data: Path, folder: Path) -> tuple[Job, dict[str, Any], int]:
    """Return the job, a spec with which rival.py trains on the same examples in order, and their token count."""
    keys = {
        "output": str(folder / "run"),
        "data.eval_size": 0,
        "data.max_samples": case.rows * (6 if CUDA else 1),
    }
    if not CUDA:
        keys["execution.precision"] = "fp32"
    job = load_job(None, keys | case.keys, model=model, data=str(data / case.file))
    ids, labels, pairs = folder / "ids.jsonl", 0, job.objective.traits.rows == "ranked"
    if pairs:
        rows = short_pairs(job.updated({"data.max_samples": None}), keys["data.max_samples"])
        job = job.updated({"data.train": str(ids), "data.shuffle": False})
        tokens = sum(
            2 * len(row["prompt_ids"]) + len(row["chosen_ids"] + row["rejected_ids"]) for row in rows
        )
    else:
        prepared = resolve(job).data
        order, labels = Sampler(job, prepared.train), len(prepared.label_names)
        examples = [
            prepared.train[i] for step in range(1, order.total_steps + 1) for i in order.indices(step)
        ]
        rows = [{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in examples]
        tokens = sum(len(row["input_ids"]) for row in rows)
    ids.write_text("".join(json.dumps(row) + "\n" for row in rows))
    spec = {"ids": str(ids), "model": model, "output": str(folder / "rival"), "lora": job.lora is not None}
    return job, spec | {"batch": job.train.global_batch_size, "labels": labels, "pairs": pairs}, tokens


def search(spec: dict[str, Any], library: str, tokens: int) -> dict[str, Any]:
    seconds, tried = {}, TRIED_ON_PAIRS if spec["pairs"] else TRIED
    for name, settings in tried.items():
        is_worth_trying = CUDA or spec["labels"] or "16" not in name
        if is_worth_trying and (library == "trl" or "padding_free" not in settings):
            try:
                seconds[name] = time_rival(spec, library, settings).seconds
                print(f"  {name}: {tokens / seconds[name]:,.0f} tokens/s", file=sys.stderr, flush=True)
            except RuntimeError as error:
                print(f"  {name} failed: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
    return tried[min(seconds, key=seconds.__getitem__)]


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare(name: str, model: str, arguments: argparse.Namespace, folder: Path) -> None:
    case = CASES[name]
    job, spec, tokens = prepare(case, model, arguments.data, folder)
    rivals = {
        title: (
            library,
            search(spec, library, tokens) if "best" in title and (arguments.search or CUDA) else settings,
        )
        for title, (library, settings) in case.rivals.items()
    }
    ours: list[Timing] = []
    theirs: dict[str, list[Timing]] = {title: [] for title in rivals}
    for _ in range(arguments.repeats):
        ours.append(time_shardrun(job, 1 if name == "two-ranks" else None))
        for title, (library, settings) in rivals.items():
            one_rank = job.updated({"execution.processes_per_node": 1})
            timing = (
                time_shardrun(one_rank, 1) if library == "shardrun" else time_rival(spec, library, settings)
            )
            # A new classifier's weights are drawn otherwise, and grouping by length changes the first batch.
            comparable = not spec["labels"] and "train_sampling_strategy" not in settings
            our, their = (each.chosen_log_prob or each.first_loss for each in (ours[-1], timing))
            if comparable and abs(their / our - 1) > (1e-2 if CUDA else 1e-3):
                raise SystemExit(f"The first steps differ: {our} and {their} ({title}).")
            theirs[title].append(timing)
            print(f"  {name}: {ours[-1].seconds:.1f} s, {title}: {timing.seconds:.1f} s", file=sys.stderr)
    seconds = statistics.median(timing.seconds for timing in ours)
    share = ours[0].flops / seconds / matmul_rate()
    for title, timings in theirs.items():
        pairs = list(zip(ours, timings, strict=True))
        chosen = [
            words for words, settings in (TRIED | TRIED_ON_PAIRS).items() if settings == rivals[title][1]
        ]
        cells = [
            name,
            ": ".join([title, *chosen]),
            spread([their.seconds / our.seconds for our, their in pairs]),
            spread([our.peak_bytes / their.peak_bytes for our, their in pairs]),
            f"{tokens / seconds:,.0f}",
            f"{statistics.median(timing.peak_bytes for timing in ours) / 2**30:.2f}",
            f"{share:.0%}",
            f"{ours[0].first_loss:.4f}, {timings[0].first_loss:.4f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Of {', '.join(CASES)}. Default: all.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--search", action="store_true", help="Try each rival's settings first, and take the fastest."
    )
    parser.add_argument("--no-hub", action="store_true", default=CUDA)
    arguments = parser.parse_args()
    arguments.data = arguments.data.absolute()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {min(unknown)}")
    left_out = {"banking77"} if arguments.no_hub else set()
    if CUDA:
        left_out.add("two-ranks")
    print(f"On {torch.cuda.get_device_name() if CUDA else f'{torch.get_num_threads()} CPU threads'}:\n")
    print(
        "| case | against | speed ratio | memory ratio | tokens/s | peak GiB | of matmul rate | first losses |"
    )
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        build = cache(lambda model_type: from_config(model_type, Path(scratch) / model_type, arguments.data))
        for name in arguments.cases or [name for name in CASES if name not in left_out]:
            model = CASES[name].model
            if model == HYBRID or arguments.no_hub:
                model = build(HYBRID if model == HYBRID else "llama")
            compare(name, model, arguments, Path(tempfile.mkdtemp(dir=scratch)))


if __name__ == "__main__":
    main()
