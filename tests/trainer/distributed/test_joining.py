"""Ranks on two nodes, each of which is a network namespace, and ranks that never come."""

import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from shardrun.trainer.distributed.network import nccl_allows
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import Exit
from support.ranks.nodes import impatient, on_its_node, second_rank_is_stuck
from support.ranks.optimizer_probes import note_timeouts
from support.runs import finish, launch, start, tiny_job


@pytest.fixture
def job(tiny_llama, chats, tmp_path):
    return tiny_job(tiny_llama, chats, tmp_path / "run", train__max_steps=1)


@pytest.fixture(scope="module")
def nodes():
    """The process ids that hold two namespaces, joined by `eth0` (10.1.0.x) and by `ib0` (10.2.0.x)."""
    if os.geteuid() != 0 or not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs root, iproute2 and network namespaces")
    command, pipes = ["unshare", "--net", "sh", "-c", "echo; read _"], {"stdin": -1, "stdout": -1}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:

        def ip(node, words):
            return subprocess.run(
                ["nsenter", f"--target={node.pid}", "--net", "ip", *words.split()]
            ).returncode

        first.stdout.readline(), second.stdout.readline()
        for network, name in enumerate(("eth0", "ib0"), start=1):
            if ip(first, f"link add {name} type veth peer name {name} netns {second.pid}"):
                pytest.skip("this kernel has no veth")
            for number, node in enumerate((first, second), start=1):
                steps = (f"address add 10.{network}.0.{number}/24 dev {name}", f"link set {name} up")
                assert not any(ip(node, words) for words in (*steps, "link set lo up"))
        yield [first.pid, second.pid]


def test_gloo_follows_the_route_even_where_the_main_node_knows_itself_as_loopback(job, nodes):
    run = launch(job, "ddp", 2, before=partial(on_its_node, nodes, {"MASTER_ADDR": "127.0.0.1"}, {}))
    assert run.read_plan().nodes == 2


def test_gloo_uses_the_interface_that_nccl_is_told_to(job, nodes):
    def received(name):
        lines = Path(f"/proc/{nodes[0]}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == f"{name}:")

    before = {name: received(name) for name in ("eth0", "ib0")}
    launch(job, "ddp", 2, before=partial(on_its_node, nodes, *[{"NCCL_SOCKET_IFNAME": "^eth"}] * 2))
    assert received("ib0") - before["ib0"] > 2 * (received("eth0") - before["eth0"])


@pytest.mark.slow
def test_nodes_that_cannot_reach_each_other_say_so(job, nodes):
    job = job.updated({"execution.hang_timeout": "3s"})
    before = partial(impatient, partial(on_its_node, nodes, *[{"GLOO_SOCKET_IFNAME": "lo"}] * 2))
    assert finish(start(job, "ddp", 2, before=before), seconds=90) == [Exit.REFUSED] * 2
    assert "Set GLOO_SOCKET_IFNAME" in RunFolder.of(job).rank_log(0).read_text()


def test_a_rank_that_never_comes_is_not_awaited_for_a_day(job):
    job = job.updated({"execution.hang_timeout": "2s"})
    first, second = start(job, "ddp", 2, before=partial(impatient, second_rank_is_stuck))
    try:
        assert finish([first], seconds=60) == [Exit.REFUSED]
    finally:
        second.kill()
    assert "did not meet" in RunFolder.of(job).rank_log(0).read_text()


@pytest.mark.parametrize(("backend", "keys"), [("zero1", {}), ("fsdp", {"execution.shard_group": 1})])
def test_the_groups_that_libraries_make_wait_a_day_too(job, tmp_path, backend, keys):
    launch(job.updated(keys), backend, 2, before=partial(note_timeouts, tmp_path))
    assert [file.name for file in tmp_path.glob("timeout-*")] == ["timeout-86400"]


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [("ib", ["ib0", "ib01"]), ("=ib0,eth", ["ib0"]), ("^ib,lo", ["eth0"]), ("^=ib0", ["lo", "eth0", "ib01"])],
)
def test_nccls_list_of_interfaces(setting, allowed):
    assert [name for name in ("lo", "eth0", "ib0", "ib01") if nccl_allows(setting, name)] == allowed
