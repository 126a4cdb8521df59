import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig

from support.models.workloads import CONFIGS

SCRIPT = Path(__file__).parents[4] / "scripts" / "rehearse.py"


@pytest.mark.slow
def test_a_rehearsal_on_fake_ranks_holds_and_sends_what_the_plan_says(tmp_path):
    AutoConfig.for_model(**CONFIGS["70b"] | {"num_hidden_layers": 4, "vocab_size": 32000}).save_pretrained(
        tmp_path
    )
    pins = ["execution.shard_group=4", "execution.context_parallel=2", "execution.activation_offload=true"]
    command = [sys.executable, SCRIPT, tmp_path, "2x4xh100-80gb", "lora=false", "data.max_length=8192", *pins]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split("|")[1].strip() for line in done.stdout.splitlines() if line.endswith("% |")]
    assert rows == ["live tensors", "all-gather", "reduce-scatter", "all-reduce", "all-to-all"]
