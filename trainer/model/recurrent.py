"""Finds the *mixers* of a hybrid model: its modules that carry state from token to token.

They are gated delta networks, Mamba's scans and short convolutions. Each has a convolution along the sequence, a
learned decay `A_log`, or both.
"""

import inspect
from collections.abc import Iterable

from torch import Tensor, nn


def _convolves(module: nn.Module) -> bool:
    return any(isinstance(child, nn.Conv1d) and child.groups > 1 for child in module.children())


def mixers_of(module: nn.Module) -> list[nn.Module]:
    """The mixers in a module, without any that lie inside another."""
    if hasattr(module, "A_log") or _convolves(module):
        return [module]
    return [mixer for child in module.children() for mixer in mixers_of(child)]


def is_mamba(mixer: nn.Module) -> bool:
    return hasattr(mixer, "A_log") and hasattr(mixer, "D")


def kernels_take_packed_rows(mixers: Iterable[nn.Module]) -> bool:
    """Whether the kernels can be told where examples start. The scan of Mamba-1, with its matrix of decays, cannot."""
    return not any(is_mamba(mixer) and mixer.get_parameter("A_log").dim() > 1 for mixer in mixers)


def chunk_length(mixers: Iterable[nn.Module]) -> int:
    """The number of tokens that the mixers round each sequence up to a multiple of."""
    scans = (mixer for mixer in mixers if hasattr(mixer, "A_log"))
    return max((getattr(mixer, "chunk_size", 1 if is_mamba(mixer) else 64) for mixer in scans), default=1)


def kernel_packages(mixers: Iterable[nn.Module]) -> tuple[str, ...]:
    """The `config.packages.STATE_KERNELS` that these mixers use on a GPU."""
    needed = set()
    for mixer in mixers:
        needed.add("causal-conv1d")
        if hasattr(mixer, "A_log"):
            needed.add("mamba-ssm" if is_mamba(mixer) else "flash-linear-attention")
    return tuple(sorted(needed))


def example_starts(mixer: nn.Module, bounds: Tensor, owners: Tensor) -> dict[str, Tensor]:
    """The arguments that tell this mixer's kernels where the examples of a row start.

    `bounds` is (examples + 1,), and `owners`, (1, tokens), is each token's example. Both are int32.
    """
    starts, takes = {"cu_seq_lens_q": bounds, "seq_idx": owners}, inspect.signature(mixer.forward).parameters
    return {key: value for key, value in starts.items() if key in takes or "kwargs" in takes}
