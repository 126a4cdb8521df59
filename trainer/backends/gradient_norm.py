"""The norm of a model's gradients, accurate at the size of a real vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor

_BLOCK = 4096


def _block_norms(gradient: Tensor) -> Tensor:
    flat = gradient.reshape(-1)
    whole, rest = flat.tensor_split([len(flat) - len(flat) % _BLOCK])
    return torch.cat([torch.linalg.vector_norm(whole.view(-1, _BLOCK), dim=1), rest.norm()[None]])


def squared_norm(gradients: Sequence[Tensor]) -> Tensor:
    """The sum of the squares of all the values, as a float64 scalar on the CPU.

    On a CPU, torch adds a tensor's squares one after another in fp32, and loses the small ones: 0.16% at 28M
    values. Norms of short blocks avoid that without a float64 copy. A GPU sums as a tree, which is accurate.
    """
    if not gradients or gradients[0].device.type != "cpu":
        return torch.nn.utils.get_total_norm(gradients).cpu().double().square()
    return torch.cat([_block_norms(gradient) for gradient in gradients]).double().square().sum()
