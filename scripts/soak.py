"""Kills a run with SIGKILL again and again, resumes it each time, and compares its curve with an unbroken one.

    python scripts/soak.py [--kills 30] [--seed 0]

The victim is a rank, `accelerate launch` or `shardrun train`, and each start has another layout. The saves that are
hit run in the background, beside the next step.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from shardrun.trainer.checkpoint.folder import saved_steps
from shardrun.trainer.run.folder import RunFolder

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.tiny import make_model, write_chats

LAYOUTS = [("ddp", 2), ("zero3", 2), ("single", 1), ("fsdp", 2), ("zero2", 2)]
MOMENTS = ["save", "step", "save", "step", "start"]
TOLERANCE = 1e-4


def start(folder: Path, name: str, steps: int, backend: str, ranks: int) -> psutil.Popen:
    keys = f"train.max_steps={steps} train.global_batch_size=5 train.learning_rate=1e-4 lora=false data.eval_size=0"
    keys += f" checkpoint.every=2 execution.precision=fp32 execution.backend={backend}"
    command = [
        sys.executable,
        "-m",
        "shardrun.launcher",
        "train",
        "--model",
        "model",
        "--data",
        "chats.jsonl",
    ]
    command += [f"output={name}", f"execution.processes_per_node={ranks}", *keys.split()]
    with (folder / f"{name}.log").open("a") as log:
        return psutil.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT)


def is_saving(run: RunFolder) -> bool:
    """Return whether a new checkpoint is being written. An old one also has a hidden name while it is deleted."""
    hidden = [int(path.name.removeprefix(".step-")[:6]) for path in run.checkpoints.glob(".step-*.partial*")]
    return max(hidden, default=0) > max(saved_steps(run), default=0)


def wait_until(condition: Callable[[], object], launcher: psutil.Popen, pause_seconds: float = 0.02) -> None:
    while not condition():
        if launcher.poll() is not None:
            raise SystemExit(f"The run ended by itself, with status {launcher.returncode}.")
        time.sleep(pause_seconds)


def freeze(processes: list[psutil.Process], frozen: bool) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend() if frozen else process.resume()


def kill_once(run: RunFolder, launcher: psutil.Popen, moment: str, draw: random.Random) -> str:
    """Kill one of the run's processes at the given moment, and return its name."""
    starts = len(run.events("start"))
    wait_until(lambda: len(run.events("start")) > starts, launcher, 0.3)
    family = [launcher, *launcher.children(recursive=True)]
    ranks = [
        process
        for process in family
        if "shardrun.trainer" in process.cmdline() and "launch" not in process.cmdline()
    ]
    if moment != "start":
        target = len(run.events("step")) + draw.choice([1, 3])
        wait_until(lambda: len(run.events("step")) >= target, launcher)
    while moment != "start":
        # An odd step has just been recorded, so the next one is running and no save is due.
        arrived = is_saving(run) if moment == "save" else len(run.events("step")) % 2 == 1
        time.sleep(draw.uniform(0, 0.02))
        if arrived:
            # Frozen, the ranks stay in that moment while it is confirmed and until the victim is dead.
            freeze(ranks, True)
            if is_saving(run) if moment == "save" else len(run.events("step")) % 2 == 1:
                break
            freeze(ranks, False)
        wait_until(lambda: launcher.poll() is None, launcher)
    if moment == "save" and not ((plan := run.read_plan()) and plan.background_saves):
        raise SystemExit("This machine has too little memory for the saves to run in the background.")
    name, victim = draw.choice(
        [("a rank", draw.choice(ranks))] * 2 + [("shardrun", launcher), ("accelerate", family[1])]
    )
    victim.kill()
    freeze(ranks, False)
    deadline = time.monotonic() + 30
    launcher.wait(30)
    while left := [p for p in family[1:] if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]:
        if time.monotonic() > deadline:
            raise SystemExit(f"Killing {name} left processes behind: {left}")
        time.sleep(0.05)
    return name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw, steps, tally = random.Random(arguments.seed), 6 * arguments.kills + 6, Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["SHARDRUN_CACHE"] = str(folder / "cache")
        make_model(folder / "model", hidden_size=128, intermediate_size=1024, initializer_range=0.02)
        write_chats(folder / "chats.jsonl", rows=41)
        whole, run = RunFolder(folder / "whole"), RunFolder(folder / "killed")
        start(folder, "whole", steps, "single", 1).wait()
        for kill in range(arguments.kills):
            moment, layout = MOMENTS[kill % len(MOMENTS)], draw.choice(LAYOUTS)
            victim = kill_once(run, start(folder, "killed", steps, *layout), moment, draw)
            tally[moment] += 1
            print(
                f"{layout[0]}: killed {victim} in a {moment}, after step {len(run.events('step'))}",
                flush=True,
            )
        if start(folder, "killed", steps, "ddp", 2).wait():
            raise SystemExit((folder / "killed.log").read_text()[-2000:])
        expected, found = whole.events("step"), run.events("step")
    if [event["step"] for event in found] != list(range(1, steps + 1)):
        raise SystemExit("Some step is missing, or is there twice.")
    worst = max(
        abs(a[key] / b[key] - 1)
        for a, b in zip(found, expected, strict=True)
        for key in ("loss", "grad_norm")
    )
    print(
        f"Kills: {dict(tally)}. Over {steps} steps the loss and gradient norm differ by at most {worst:.1e}."
    )
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
