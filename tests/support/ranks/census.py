"""Counting the tensors that are alive in a rank, as a `before` of `runs.start`."""

import gc
import os
from pathlib import Path

import torch


def count_tensors(folder):
    """Before each training pass, writes down the bytes of all tensors."""

    def count(module, inputs):
        if type(module).__name__.removeprefix("FSDP") == "Root" and module.training:
            gc.collect()
            tensors = (
                getattr(t, "_local_tensor", t) for t in gc.get_objects() if issubclass(type(t), torch.Tensor)
            )
            storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)
            held = {storage.data_ptr(): storage.nbytes() for storage in storages}
            Path(folder, f"held-{os.environ.get('RANK', 0)}").write_text(str(sum(held.values())))

    torch.nn.modules.module.register_module_forward_pre_hook(count)
