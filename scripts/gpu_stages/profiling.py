"""The stage that shows where a step spends its time."""

import sys

from .stage import SCRIPTS, Stage, require
from .training import inputs_for, overrides

_ROWS_IN_A_STEP = 2  # The profiler takes seconds to sum up each pass.


def profile_steps(stage: Stage) -> None:
    """Write the tables of profile_step.py for LoRA and for QLoRA."""
    size = stage.size
    for title, quantization in {"LoRA": "none", "QLoRA": "4bit"}.items():
        stage.write(f"### {title} on `{size.lora_model.name}`\n")
        with stage.attempt(title):
            if quantization != "none":
                require("bitsandbytes")
            inputs = inputs_for(stage, size.lora_model, size.length)
            keys = {"model.quantization": quantization, "train.global_batch_size": _ROWS_IN_A_STEP}
            command = [sys.executable, SCRIPTS / "profile_step.py", *inputs, *overrides(stage, keys)]
            stage.write("\n".join(stage.run(command)))
        stage.write("")
