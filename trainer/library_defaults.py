"""Settings that other libraries read once, so a process makes them before it imports any."""

import logging
import os


def set_library_defaults() -> None:
    # In bf16 on a CPU, each cache would keep the kernels of 1,024 shapes, and few micro-batches share a shape.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "32")
    # PEFT imports bitsandbytes for any adapter, and on newer CPUs that warns of a kernel for inference alone.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
