"""Running a GPU's fused path on CPU ranks. The functions are `before`s of `runs.start`."""

import torch

from shardrun.trainer.model.kernels import cross_entropy, gated_activation, head, rms_norm
from shardrun.trainer.planning import choices


def plan_ligers_kernels():
    choose = choices.choose_kernels

    def as_on_a_gpu(job, shape, device, *rest):
        return choose(job, shape, device.model_copy(update={"kind": "cuda"}), *rest)

    choices.choose_kernels = as_on_a_gpu


class Doubled(torch.autograd.Function):
    """The right value, and twice the gradient."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler.")


def stand_ins(wrong=False):
    """Torch's formulas in the place of Liger's kernels. With `wrong`, each has a fault of another kind."""
    plan_ligers_kernels()
    rms_norm.liger_kernel = rms_norm.rms_norm
    gated_activation.liger_kernel = gated_activation.gated_activation
    cross_entropy.liger_kernel = head._cross_entropy
    if wrong:
        rms_norm.liger_kernel = lambda *arguments: Doubled.apply(rms_norm.rms_norm(*arguments))
        gated_activation.liger_kernel = lambda gate, up, _: torch.relu(gate) * up
        cross_entropy.liger_kernel = no_compiler


def wrong_packed_gradients():
    """Packed attention gives the right values and wrong gradients."""
    from shardrun.trainer.model.kernels import attention

    right = attention.piecewise_attention
    attention.piecewise_attention = lambda *arguments: Doubled.apply(right(*arguments))


def copy_as_cuda_does(damage_fp32=False):
    """CUDA's `_foreach_copy_` takes 16-bit floats through fp32, so every NaN comes out as 0x7FFF."""
    copy = torch._foreach_copy_

    def through_fp32(targets, sources, **options):
        copy(targets, sources, **options)
        for target in targets:
            if target.dtype in (torch.bfloat16, torch.float16):
                target.view(torch.int16)[target.isnan()] = 0x7FFF
            elif damage_fp32:
                target.view(torch.int32)[-1:] ^= 1

    torch._foreach_copy_ = through_fp32
