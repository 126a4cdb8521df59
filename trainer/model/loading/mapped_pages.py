"""Gives back the pages of a weight file once their weights have been copied.

A file stays mapped while any of its tensors lives, and every page that was read stays resident. So a checkpoint in
fp32 that is cast to bf16 would be held one and a half times over by the end of loading.
"""

import ctypes
import mmap
import sys
from collections.abc import Iterable

import psutil
from torch import Tensor

_SMALLEST_FILE_BYTES = 2**20


def _unchanged_file_mappings() -> list[range]:
    """The addresses that map a file and were never written to. Dropping their pages loses nothing."""
    if sys.platform != "linux":
        return []
    regions = psutil.Process().memory_maps(grouped=False)
    return [
        range(*(int(address, 16) for address in region.addr.split("-")))
        for region in regions
        if region.path.startswith("/")
        and region.size >= _SMALLEST_FILE_BYTES
        and not (region.anonymous or region.swap)
    ]


class MappedPages:
    """Knows which of a model's weights are read straight from their files. They must not be changed in place."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        mappings = _unchanged_file_mappings()
        self._addresses = {
            weight: weight.data_ptr()
            for weight in weights
            if weight.is_cpu
            and weight.is_contiguous()
            and any(weight.data_ptr() in each for each in mappings)
        }

    def release(self, weight: Tensor, placed: Tensor) -> None:
        """Drops the weight's pages from this process, unless `placed` still uses them. A later read maps them again."""
        address = self._addresses.pop(weight, None)
        if address is None or address != weight.data_ptr() or address == placed.data_ptr():
            return
        start = address + -address % mmap.PAGESIZE
        size = (address + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if size > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
