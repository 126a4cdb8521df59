"""Defaults for settings that other libraries read only once, at import or at first use."""

import atexit
import gc
import logging
import os
import sys
import warnings

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
# Blocks that are not rounded must not be cached either: torch 2.13 would reuse one for a larger request.
_EXACT_PINNING = "pinned_max_round_threshold_mb:64,pinned_max_cached_size_mb:64"
_TORCH_WITH_EXACT_PINNING = (2, 13)  # Earlier releases refuse those settings.
_HARMLESS = ("Setting accelerator to CPU", "unauthenticated requests")


def _stop_rounding_pinned_blocks() -> None:
    """Stops torch from rounding pinned blocks up to powers of two, since DeepSpeed's offloaded blocks are huge."""
    from importlib.metadata import version

    if tuple(map(int, version("torch").split(".")[:2])) >= _TORCH_WITH_EXACT_PINNING:
        for name in _ALLOCATOR_VARIABLES:
            if name in os.environ and "pinned_max" not in os.environ[name]:
                os.environ[name] = f"{os.environ[name]},{_EXACT_PINNING}".lstrip(",")


def pins_exact_sizes() -> bool:
    """Whether this process's large pinned blocks take no more than their size."""
    return any(_EXACT_PINNING in os.environ.get(name, "") for name in _ALLOCATOR_VARIABLES)


def set_library_defaults() -> None:
    """Set the defaults. Call this before importing torch. Variables that the user has set are kept."""
    # In bf16 on a CPU, each cache would keep the kernels of 1,024 shapes, and few micro-batches share a shape.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "32")
    # Micro-batches differ in length, which fragments fixed-size GPU segments until memory runs out.
    if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        _stop_rounding_pinned_blocks()
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # As `accelerate launch` does.
    # PEFT imports bitsandbytes for any adapter, which on newer CPUs warns about an inference-only kernel.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def _matters(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in _HARMLESS)


def quiet_libraries() -> None:
    """Keep the libraries' chatter off a command's screen. Call this before importing them.

    shardrun makes its own checks of what Transformers warns of, such as missing weights. A rank's log keeps it all.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for name in ("DeepSpeed", "huggingface_hub.utils._http"):
        logging.getLogger(name).addFilter(_matters)
    logging.getLogger("kernels").setLevel(logging.ERROR)  # bitsandbytes asks it for an inference-only kernel.
    if not sys.warnoptions:  # A FutureWarning is meant for shardrun's developers, not its users.
        warnings.simplefilter("ignore", FutureWarning)


def _leave_objects_behind() -> None:
    gc.freeze()
    # Triton's bindings would then list their objects as leaked, in thirty lines.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def exit_quickly() -> None:
    """Skips garbage collection at exit, which takes seconds. Call this before importing the libraries.

    Exit handlers run in reverse order, so the libraries' own still run first, and can print.
    """
    atexit.register(_leave_objects_behind)


def set_up_command() -> None:
    """Make the libraries quiet and quick in a launcher's process. Call this before importing them."""
    # At its default threshold, the garbage collector takes a third of the time of importing torch and transformers.
    gc.set_threshold(100_000)
    set_library_defaults()
    quiet_libraries()
    exit_quickly()
