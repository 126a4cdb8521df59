"""Ranks that leave an empty file named for what they use. Each is a `before` of `runs.start`."""

from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


def note_optimizers(folder):
    register_optimizer_step_pre_hook(lambda used, *_: Path(folder, f"stepped-{type(used).__name__}").touch())


def without_a_compiler(folder):
    def load(*_):
        raise RuntimeError("no compiler")

    pytest.MonkeyPatch().setattr("deepspeed.ops.op_builder.CPUAdamBuilder.load", load)
    note_optimizers(folder)


def note_rotary_types(folder):
    def note(module, _):
        if hasattr(module, "inv_freq"):
            Path(folder, f"rotary-{module.inv_freq.dtype}").touch()

    torch.nn.modules.module.register_module_forward_pre_hook(note)


def note_timeouts(folder):
    def note(*_):
        for group in torch.distributed.distributed_c10d._world.pg_map:
            timeout = group._get_backend(torch.device("cpu")).options._timeout
            Path(folder, f"timeout-{timeout.total_seconds():.0f}").touch()

    register_optimizer_step_pre_hook(note)
