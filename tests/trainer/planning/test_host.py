import pytest

from shardrun.trainer.planning.device import Host
from shardrun.trainer.planning.host import local_cpu, local_host

MIB = 2**20
VERSION_2 = {
    "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
    "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max\n",
    "sys/fs/cgroup/slurm/job_7/step_0/cpu.max": "max 100000\n",
    "sys/fs/cgroup/slurm/job_7/memory.max": f"{300 * MIB}\n",
    "sys/fs/cgroup/slurm/cpu.max": "50000 100000\n",
}
# A container sees its own group at the root, under the host's name for it.
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{300 * MIB}\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_the_tightest_cgroup_above_the_process_limits_it(tmp_path, files):
    assert local_host({}, lay_out(tmp_path, files)) == Host(cores=1, memory=300 * MIB)


@pytest.mark.parametrize("variable", ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"])
def test_slurm_limits_a_node_without_cgroups(tmp_path, variable):
    assert local_host({"SLURM_CPUS_ON_NODE": "1", variable: "200"}, tmp_path) == Host(
        cores=1, memory=200 * MIB
    )


@pytest.mark.parametrize(
    ("flags", "bf16"), [("avx2 avx512f", False), ("avx512_bf16", True), ("amx_bf16", True)]
)
def test_bf16_needs_instructions_for_it(tmp_path, flags, bf16):
    root = lay_out(tmp_path, {"proc/cpuinfo": f"model name\t: Xeon\nflags\t\t: fpu {flags}\n\n"})
    device = local_cpu(Host(cores=4, memory=900), root).shared_by(3)
    assert (device.name, device.bf16, device.memory) == ("Xeon", bf16, 300)
