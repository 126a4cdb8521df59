"""Predicted against measured peak memory, over real runs of models with random weights.

    python scripts/benchmarks/memory.py                # the held-out runs, as a table for the docs
    python scripts/benchmarks/memory.py --calibration  # the runs that the constants are fixed on
    python scripts/benchmarks/memory.py --scale 3      # wider models, to load a GPU

The peak is that of the fullest rank: resident memory on a CPU, and what torch's allocator reserved on a GPU.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from shardrun.launcher.hardware import detect_hardware
from shardrun.launcher.planning.dry_run import plan_only
from shardrun.launcher.runs.generated_files import launch_command, write_run_files
from shardrun.launcher.runs.restarting import clear_run
from shardrun.launcher.runs.supervising import ranks_environment
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.planning.memory.estimate import outside_allocator_bytes
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError

MEDIAN_ERROR_AT_MOST, UNDER_AT_MOST = 0.05, 0.10
TASKS = {"bert": "text-classification", "t5": "seq2seq"}
METHODS = {
    "full": {"lora": False},
    "lora": {"lora": True},
    "4bit": {"lora": True, "model.quantization": "4bit"},
}


class Case(NamedTuple):
    architecture: str
    width: int
    layers: int
    length: int
    method: str
    checkpointing: bool = False
    backend: str = "single"


CALIBRATION = [
    Case("llama", 64, 2, 64, "lora"),
    Case("llama", 640, 8, 1024, "lora"),
    Case("llama", 640, 8, 1024, "lora", True),
    Case("llama", 640, 8, 512, "full"),
    Case("llama", 640, 8, 512, "4bit"),
    Case("llama", 640, 8, 512, "full", False, "ddp"),
    Case("llama", 640, 8, 512, "full", False, "fsdp"),
    Case("llama", 640, 8, 512, "full", False, "zero2"),
    Case("llama", 640, 8, 512, "full", False, "zero3"),
    Case("llama", 640, 8, 512, "lora", False, "fsdp"),
    Case("mixtral", 384, 4, 512, "full"),
    Case("bert", 512, 6, 384, "full"),
]
# Only Llama, Mixtral and BERT are in a calibration run.
HELD_OUT = [
    Case("llama", 768, 6, 256, "full"),
    Case("llama", 768, 6, 2048, "lora"),
    Case("llama", 768, 6, 2048, "full", True),
    Case("llama", 768, 6, 768, "4bit", True),
    Case("llama", 768, 6, 768, "full", False, "zero1"),
    Case("llama", 768, 6, 768, "lora", False, "zero3"),
    Case("qwen2", 512, 12, 384, "lora"),
    Case("qwen2", 512, 12, 1536, "lora"),
    Case("qwen2", 512, 12, 1536, "lora", True),
    Case("qwen2", 512, 12, 768, "full"),
    Case("qwen2", 512, 12, 768, "4bit"),
    Case("qwen2", 512, 12, 768, "full", True, "fsdp"),
    Case("qwen2", 512, 12, 768, "full", False, "zero2"),
    Case("gpt2", 768, 6, 1024, "full"),
    Case("gpt2", 768, 6, 1024, "lora", True),
    Case("gpt2", 768, 6, 512, "lora", False, "ddp"),
    Case("gpt2", 768, 6, 512, "full", False, "zero3"),
    Case("mixtral", 512, 3, 768, "full", True),
    Case("bert", 768, 4, 512, "full"),
    Case("bert", 768, 4, 128, "lora"),
    Case("t5", 512, 4, 512, "full"),
    Case("t5", 512, 4, 512, "lora", True),
    Case("phi3", 512, 12, 1024, "lora", True),
    Case("qwen3_moe", 512, 6, 768, "lora"),
    Case("qwen3_moe", 512, 6, 768, "4bit", True),
    Case("qwen3_5_text", 768, 8, 512, "lora"),
    Case("qwen3_5_text", 768, 8, 512, "full", True),
]
VOCABULARY = 16000


def save_model(case: Case, folder: Path) -> None:
    width, heads = case.width, case.width // 64
    sizes: dict[str, Any] = {
        "hidden_size": width,
        "num_hidden_layers": case.layers,
        "num_attention_heads": heads,
    }
    if case.architecture == "t5":
        sizes = {"d_model": width, "d_ff": 4 * width, "num_layers": case.layers, "num_heads": heads}
        sizes["decoder_start_token_id"] = 0
    elif case.architecture == "bert":
        sizes["intermediate_size"] = 4 * width
    elif case.architecture != "gpt2":
        sizes |= {"intermediate_size": 3 * width, "num_key_value_heads": max(1, heads // 2)}
    if case.architecture == "qwen3_moe":
        sizes |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": width // 2}
    if case.architecture == "qwen3_5_text":
        sizes |= {"head_dim": 64, "linear_num_key_heads": heads // 2, "linear_num_value_heads": heads}
        sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    config = transformers.AutoConfig.for_model(case.architecture, **sizes, **tokens)
    kind = {"bert": "MaskedLM", "t5": "Seq2SeqLM"}.get(case.architecture, "CausalLM")
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    # Decoders are published in bf16, and the older families in fp32.
    model.to(
        torch.float32 if case.architecture in ("gpt2", "bert", "t5") else torch.bfloat16
    ).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    tokenizer.save_pretrained(folder)


def write_data(case: Case, file: Path) -> None:
    draw = random.Random(0)

    def ids(count: int) -> list[int]:
        return [draw.randrange(1000, VOCABULARY) for _ in range(count)]

    def text(count: int) -> str:
        return " ".join(f"w{index}" for index in ids(count))

    def row(index: int) -> dict[str, Any]:
        if case.architecture == "bert":
            return {"text": text(case.length), "label": f"class {index % 2}"}
        if case.architecture == "t5":
            return {"source": text(case.length), "target": text(case.length // 4)}
        return {"input_ids": ids(case.length)}

    file.write_text("".join(json.dumps(row(index)) + "\n" for index in range(8)))


def run_case(case: Case, work: Path, name: str, precision: str) -> tuple[int, int]:
    """Run the case, and return its predicted and measured peak memory in bytes."""
    model, data = work / f"{case.architecture}-{case.width}-{case.layers}", work / f"{name}.jsonl"
    if not model.exists():
        save_model(case, model)
    write_data(case, data)
    ranks = 1 if case.backend == "single" else 2
    keys = {
        "task": TASKS.get(case.architecture, "causal-lm"),
        "output": str(work / name),
        "data.eval_size": 0,
        "train.global_batch_size": ranks * (2 if case.length < 1024 else 1),
        "train.max_steps": 2,
        "execution.precision": precision,
        "execution.backend": case.backend,
        "execution.processes_per_node": ranks,
        "execution.gradient_checkpointing": case.checkpointing,
        "execution.context_parallel": 1,
        **METHODS[case.method],
    }
    job, hardware = load_job(None, keys, model=str(model), data=str(data)), detect_hardware()
    plan, run = plan_only(job, hardware), RunFolder.of(job)
    write_run_files(run, job, plan)
    # Threads that spin while they wait would crawl on a machine that is doing anything else.
    environment = ranks_environment() | {"OMP_WAIT_POLICY": "passive"}
    alone = [sys.executable, "-m", "shardrun.trainer", str(run.job_file)]
    done = subprocess.run(
        alone if ranks == 1 else launch_command(run, plan), env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{case} failed: {run.read_status().get('error') or done.stderr[-2000:]}")
    measured = run.events("memory")[-1]["measured"]
    clear_run(run)
    return plan.memory.peak - outside_allocator_bytes(hardware.kind, plan), measured


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--calibration", action="store_true")
    parser.add_argument("--scale", type=int, default=1, help="multiplies each model's width")
    parser.add_argument("--precision", default="auto", help="a value of execution.precision")
    parser.add_argument("--only", type=int, nargs="+", metavar="ROW", help="rows to run, from 1")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    cases = CALIBRATION if arguments.calibration else HELD_OUT
    print(f"{detect_hardware().name}, torch {torch.__version__}\n")
    print("| model | tokens | method | checkpointing | backend | predicted MiB | measured MiB | error |")
    print("|---|--:|---|---|---|--:|--:|--:|")
    errors = []
    with tempfile.TemporaryDirectory() as work:
        for number in arguments.only or range(1, len(cases) + 1):
            case = cases[number - 1]._replace(width=cases[number - 1].width * arguments.scale)
            try:
                with redirect_stdout(sys.stderr):  # DeepSpeed logs to standard output.
                    predicted, measured = run_case(case, Path(work), f"run-{number}", arguments.precision)
            except UserError as error:
                print(f"Row {number} cannot run here: {error}", file=sys.stderr)
                continue
            errors.append(predicted / measured - 1)
            cells = [f"{case.architecture} {case.width} x {case.layers}", case.length, case.method]
            cells += ["on" if case.checkpointing else "off", case.backend, predicted >> 20, measured >> 20]
            print(f"| {' | '.join(map(str, cells))} | {errors[-1]:+.1%} |", flush=True)
    median = statistics.median(map(abs, errors))
    print(f"\n{len(errors)} runs: median error {median:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}.")
    return int(median > MEDIAN_ERROR_AT_MOST or min(errors) < -UNDER_AT_MOST)


if __name__ == "__main__":
    sys.exit(main())
