"""Runs Liger's real kernels on the CPU, in Triton's interpreter: `python -m support.interpreted_liger JOB...`.

It prints each kernel check's failure as JSON, then trains the jobs with the kernels.
"""

import json
import os
import sys

os.environ["TRITON_INTERPRET"] = "1"  # Read as Triton is imported.

import torch
import triton
import triton.language as tl
from liger_kernel.ops import cross_entropy as ligers_loss
from liger_kernel.ops import geglu
from liger_kernel.ops import rms_norm as ligers_norm
from triton.runtime import interpreter

from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.engine.rank import run_rank
from shardrun.trainer.model.kernels import cross_entropy, gated_activation, rms_norm
from shardrun.trainer.model.kernels.base import Checker
from shardrun.trainer.model.kernels.head import LogitRule
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.stopping import StopRequest
from support.ranks.kernels import plan_ligers_kernels


@triton.jit
def rsqrt(x):
    return 1 / tl.sqrt(x)


@triton.jit
def tanh(x):
    return 2 / (1 + tl.exp(-2 * x)) - 1


def fill_the_interpreters_gaps():
    """It has no libdevice, and passes a float argument as Python's, which has no `.to`."""
    ligers_norm.rsqrt, geglu.tanh, ligers_loss.tanh = rsqrt, tanh, tanh
    convert = interpreter._implicit_cvt

    def with_floats(value):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(torch.tensor([value]).numpy(), tl.float32), tl.float32)

    interpreter._implicit_cvt = with_floats


def failures(dtype):
    checker = Checker(torch.device("cpu"), dtype)
    return {
        "llama norm": rms_norm.check_size(checker, 4096, 1e-5, 0.0),
        "gemma norm": rms_norm.check_size(checker, 2304, 1e-6, 1.0),
        "head norm": rms_norm.check_size(checker, 128, 1e-6, 0.0),
        "swiglu": gated_activation.check_size(checker, 14336, "silu"),
        "geglu": gated_activation.check_size(checker, 9216, "gelu_tanh"),
        "loss": cross_entropy.check_size(checker, 128256, LogitRule()),
        "capped loss": cross_entropy.check_size(checker, 50257, LogitRule(0.5, 3.0)),
    }


if __name__ == "__main__":
    fill_the_interpreters_gaps()
    print(json.dumps({str(dtype): failures(dtype) for dtype in (torch.float32, torch.float16)}), flush=True)
    plan_ligers_kernels()
    for file in sys.argv[1:]:
        job = load_job(file, {})
        run_rank(job, StopRequest(RunFolder.of(job), None), sys.stderr)
