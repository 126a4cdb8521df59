"""Fine-tunes a pretrained model for each task on public data, and prints its scores before and after.

    python scripts/benchmarks/scores.py DATA_FOLDER [CASE ...] [--output runs/scores]

DATA_FOLDER holds the files named below. A run that was interrupted is resumed.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from shardrun.trainer.run.files import read_json
from shardrun.trainer.run.folder import RunFolder

DISTILBERT = "distilbert/distilbert-base-uncased"


class Case(NamedTuple):
    task: str
    model: str
    train: str
    eval: str
    keys: str
    scores: str


CASES = {
    "banking77": Case(
        "text-classification", DISTILBERT, "classification/banking77-train.csv", "classification/banking77-test.csv",
        "train.global_batch_size=32 train.epochs=1.5 train.learning_rate=2e-4 "
        "train.schedule=linear train.warmup_ratio=0.1",
        "accuracy f1 macro_f1",
    ),
    "wnut17": Case(
        "token-classification", DISTILBERT, "tagging/wnut17-train.conll", "tagging/wnut17-dev.conll",
        "train.learning_rate=1e-4 train.schedule=linear", "f1 precision recall",
    ),
    "scitldr": Case(
        "seq2seq", "google-t5/t5-small", "seq2seq/scitldr-train.jsonl", "seq2seq/scitldr-dev.jsonl",
        "train.global_batch_size=8 data.max_samples=240 data.max_length=256 "
        "train.learning_rate=1e-3 eval.max_new_tokens=40",
        "rouge1 rouge2 rougeL bleu",
    ),
    "squad2": Case(
        "question-answering", "distilbert/distilbert-base-cased-distilled-squad", "qa/squad2-train.json",
        "qa/squad2-dev.json", "data.max_samples=2000 data.max_length=384 train.learning_rate=5e-5",
        "f1 exact_match answerable_f1",
    ),
}  # fmt: skip


def shardrun(*words: str) -> str:
    command = [sys.executable, "-m", "shardrun.launcher", *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Of {', '.join(CASES)}. Default: all.")
    parser.add_argument("--output", type=Path, default=Path("runs/scores"))
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {min(unknown)}")
    print("| case | score | before | after |\n|---|---|---|---|")
    for name in arguments.cases or CASES:
        case, run = CASES[name], RunFolder((arguments.output / name).absolute())
        keys = [
            f"task={case.task}",
            f"data.eval={arguments.data / case.eval}",
            f"output={run.path}",
            *case.keys.split(),
        ]
        keys += ["eval.every=1000000", *(["data.prefix=summarize: "] if case.task == "seq2seq" else [])]
        shardrun("train", "--model", case.model, "--data", str(arguments.data / case.train), *keys)
        before = json.loads(shardrun("eval", str(run.path), "--base", "--json"))
        after = read_json(run.path / "eval_results.json")
        for score in case.scores.split():
            print(f"| {name} | {score} | {before[score]:.4g} | {after[score]:.4g} |", flush=True)


if __name__ == "__main__":
    main()
