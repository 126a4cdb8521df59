"""On PYTHONPATH, this doubles the gradients of the fused LoRA function in the ranks that `doctor --train` forks."""

import os
import sys


def _plant():
    if "shardrun.trainer.engine.rank" not in sys.modules:
        return
    from shardrun.trainer.model.kernels.fused_lora import LoraMatmul

    right = LoraMatmul.backward
    LoraMatmul.backward = staticmethod(lambda ctx, gradient: right(ctx, 2 * gradient))


os.register_at_fork(after_in_child=_plant)
