"""The throwaway Slurm cluster of scripts/slurm-cluster, for tests."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "slurm-cluster"


@contextmanager
def running_cluster(nodes):
    if os.geteuid() != 0:
        pytest.skip("the Slurm cluster needs root")
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("Slurm is not installed: apt-get install slurm-wlm munge iproute2")
    if subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]).returncode:
        pytest.skip("this container may not make namespaces, which the Slurm cluster runs in")
    # Not under pytest's folder, whose path can be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, pytest.MonkeyPatch.context() as patch:
        subprocess.run([SCRIPT, "up", folder, str(nodes)], check=True)
        try:
            patch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")
            patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
            yield Path(folder)
        finally:
            subprocess.run([SCRIPT, "down", folder], check=True)


def slurm(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.strip()
