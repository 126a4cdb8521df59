"""Runs Liger's real kernels on the CPU, in Triton's interpreter: `python -m support.interpreted_liger JOB...`.

It prints each kernel check's objection as JSON, then trains the jobs with the kernels.
"""

import json
import os
import sys

os.environ["TRITON_INTERPRET"] = "1"  # Read as Triton is imported.

import torch
import triton
import triton.language as tl
from liger_kernel.ops import cross_entropy, geglu, rms_norm
from triton.runtime import interpreter

from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.engine.rank import run_rank
from shardrun.trainer.model.kernels import liger
from shardrun.trainer.model.kernels.checks import KernelChecks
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
    rms_norm.rsqrt, geglu.tanh, cross_entropy.tanh = rsqrt, tanh, tanh
    convert = interpreter._implicit_cvt

    def with_floats(value):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(torch.tensor([value]).numpy(), tl.float32), tl.float32)

    interpreter._implicit_cvt = with_floats


def objections(dtype):
    checks = KernelChecks(torch.device("cpu"), dtype)
    return {
        "llama norm": checks.rms_norm(liger.rms_norm, 4096, 1e-5, 0.0),
        "gemma norm": checks.rms_norm(liger.rms_norm, 2304, 1e-6, 1.0),
        "head norm": checks.rms_norm(liger.rms_norm, 128, 1e-6, 0.0),
        "swiglu": checks.gated_activation(liger.gated_activation, 14336, "silu"),
        "geglu": checks.gated_activation(liger.gated_activation, 9216, "gelu_tanh"),
        "loss": checks.cross_entropy(liger.cross_entropy, 128256, LogitRule()),
        "capped loss": checks.cross_entropy(liger.cross_entropy, 50257, LogitRule(0.5, 3.0)),
    }


if __name__ == "__main__":
    fill_the_interpreters_gaps()
    print(json.dumps({str(dtype): objections(dtype) for dtype in (torch.float32, torch.float16)}), flush=True)
    plan_ligers_kernels()
    for file in sys.argv[1:]:
        job = load_job(file, {})
        run_rank(job, StopRequest(RunFolder.of(job), None), sys.stderr)
