"""Where one optimizer step of a job spends its time on this machine's first device, by operation.

python scripts/profile_step.py MODEL DATA [KEY=VALUE ...]
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from shardrun import launcher
from shardrun.trainer.util.library_defaults import set_library_defaults

# As the ranks do, before they import torch.
set_library_defaults()
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import torch  # noqa: E402
from torch.optim.optimizer import register_optimizer_step_post_hook  # noqa: E402

SHOWN = 15
PROFILED_STEP = 3


class StepProfile:
    """Profiles one step of a run in this process, from the previous optimizer update to the step's own."""

    def __init__(self, folder: Path) -> None:
        self.profiler = torch.profiler.profile()
        self.seconds = 0.0
        self._folder, self._began = folder, 0.0

    def finished_steps(self) -> list[dict]:
        """Return the `step` events of the run inside the folder."""
        lines = (
            line for file in self._folder.glob("*/metrics.jsonl") for line in file.read_text().splitlines()
        )
        return [event for event in map(json.loads, lines) if event["event"] == "step"]

    def after_update(self, *_: object) -> None:
        """Start or stop the profiler. A step is recorded after its update, and the trial pass is never recorded."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now, step = time.perf_counter(), len(self.finished_steps()) + 1
        if step == PROFILED_STEP - 1:
            self.profiler.start()
            self._began = time.perf_counter()
        elif step == PROFILED_STEP:
            self.profiler.stop()
            self.seconds = now - self._began

    def seconds_by_operation(self) -> dict[str, float]:
        """On a GPU, a kernel's time counts for the operation that launched it."""
        on_gpu = torch.cuda.is_available()
        return {
            entry.key: (entry.self_device_time_total if on_gpu else entry.self_cpu_time_total) / 1e6
            for entry in self.profiler.key_averages()
            if entry.device_type == torch.autograd.DeviceType.CPU
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        profile = StepProfile(Path(folder))
        register_optimizer_step_post_hook(profile.after_update)
        overrides = [*arguments.overrides, f"output={folder}/run", f"train.max_steps={PROFILED_STEP}"]
        try:
            launcher.train(None, overrides, model=arguments.model, data=arguments.data, debug=True)
        except launcher.UserError as error:
            sys.exit(f"error: {error}")
        tokens = profile.finished_steps()[-1]["tokens"]
    times = profile.seconds_by_operation()
    total = sum(times.values())
    if not total:
        sys.exit(
            "error: The profiler recorded no time. On a GPU it needs CUPTI, which some containers forbid."
        )
    print(
        f"{tokens:,} tokens in {profile.seconds:.2f} s under the profiler, {total:.2f} s of it in operations.\n"
    )
    print("| operation | share |\n|---|--:|")
    for name in sorted(times, key=times.__getitem__, reverse=True)[:SHOWN]:
        print(f"| `{name}` | {times[name] / total:.1%} |")


if __name__ == "__main__":
    main()
