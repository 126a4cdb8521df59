"""What a process sets before it imports torch."""

import os
import subprocess
import sys

import pytest

from shardrun.trainer.fit.host import local_cpu, local_host

MANY_SHAPES = """
from shardrun.trainer.library_defaults import set_library_defaults
set_library_defaults()
import psutil, torch
layer, resident = torch.nn.Linear(768, 3072, dtype=torch.bfloat16), []
for rows in range(300, 100, -1):
    layer(torch.ones(rows, 768, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
    resident.append(psutil.Process().memory_info().rss)
print((resident[-1] - resident[20]) >> 20)
"""


@pytest.mark.skipif(not local_cpu(local_host()).native_bf16, reason="needs a CPU that computes in bf16")
def test_memory_does_not_grow_with_the_shapes_that_a_cpu_has_seen():
    unset = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    assert int(subprocess.check_output([sys.executable, "-c", MANY_SHAPES], env=unset)) < 50
