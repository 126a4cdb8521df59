"""The process-wide settings of a GPU's rank. torch keeps them in a CPU build too."""

import subprocess
import sys

import pytest

PROGRAM = """
from types import SimpleNamespace
import torch
from shardrun.trainer.engine.device_settings import use_device

print(torch.backends.cuda.cudnn_sdp_enabled())
use_device(SimpleNamespace(device=torch.device("cuda")), SimpleNamespace(tf32=True))
print(torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.matmul.allow_tf32)
"""


@pytest.mark.slow
def test_cudnn_is_not_left_to_plan_attention_for_each_new_shape():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() == [
        "True",
        "False",
        "True",
    ]
