"""What a node's one task is given on a real cluster, whose GPUs are only declared."""

import sys

import pytest

from shardrun.slurm.script import BatchScript, render
from support.cluster import running_cluster, slurm

pytestmark = pytest.mark.slurm

ON_GPU_NODES = ["--partition=gpu", "--nodes=2", "--mem=1G"]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with running_cluster(nodes=2):
        yield


@pytest.mark.parametrize(
    "options", ["--ntasks-per-node=2 --gpus-per-task=a100:1", "--gpus=4 --ntasks-per-gpu=1", "--gres=gpu:2"]
)
def test_in_a_users_allocation_it_gets_all_the_nodes_gpus(options):
    program = (
        "import subprocess; from shardrun.slurm.allocation import current_allocation; "
        "subprocess.run([*current_allocation().srun(), 'printenv', 'CUDA_VISIBLE_DEVICES'])"
    )
    assert (
        slurm("salloc", *ON_GPU_NODES, *options.split(), sys.executable, "-c", program).split() == ["0,1"] * 2
    )


def test_in_a_batch_job_it_gets_the_cores_that_were_asked_for_each_gpu(tmp_path):
    ranks = tmp_path / "python"
    ranks.write_text('#!/bin/bash\n[[ $3 != ranks ]] || echo "$SLURM_CPUS_PER_TASK"\n')
    ranks.chmod(0o755)
    options = {"ntasks-per-node": "1", "gres": "gpu:2", "cpus-per-gpu": "3", "output": str(tmp_path / "log")}
    (tmp_path / "job.sbatch").write_text(
        render(BatchScript(str(tmp_path), options, str(ranks), str(tmp_path)))
    )
    slurm("sbatch", "--wait", *ON_GPU_NODES, tmp_path / "job.sbatch")
    assert (tmp_path / "log").read_text().split() == ["6", "6"]
