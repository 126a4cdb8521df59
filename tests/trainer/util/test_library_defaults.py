"""What a process sets before it imports torch."""

import os
import subprocess
import sys

import pytest

from shardrun.trainer.planning.host import local_cpu, local_host

MANY_SHAPES = """
from shardrun.trainer.util.library_defaults import set_library_defaults
set_library_defaults()
import psutil, torch
layer, resident = torch.nn.Linear(768, 3072, dtype=torch.bfloat16), []
for rows in range(300, 100, -1):
    layer(torch.ones(rows, 768, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
    resident.append(psutil.Process().memory_info().rss)
print((resident[-1] - resident[20]) >> 20)
"""


@pytest.mark.slow
@pytest.mark.skipif(not local_cpu(local_host()).native_bf16, reason="needs a CPU that computes in bf16")
def test_memory_does_not_grow_with_the_shapes_that_a_cpu_has_seen():
    unset = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    assert int(subprocess.check_output([sys.executable, "-c", MANY_SHAPES], env=unset)) < 50


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "expandable_segments:True"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, "max_split_size_mb:64"),
    ],
)
def test_the_gpus_allocator_expands_its_segments_unless_the_user_has_set_it_up(given, expected):
    code = (
        "from shardrun.trainer.util.library_defaults import set_library_defaults; set_library_defaults(); import os; "
        "print(*(value for name, value in os.environ.items() if name.endswith('_ALLOC_CONF')))"
    )
    unset = {name: value for name, value in os.environ.items() if not name.endswith("_ALLOC_CONF")}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=unset | given, text=True).strip()
        == expected
    )
