import pytest

from shardrun.launcher.cluster.batch_script import script_for, time_limit
from shardrun.launcher.cluster.sizing import choose_request, possible_requests
from shardrun.launcher.cluster.submitting import usable_kinds
from shardrun.launcher.cluster.warning import warning_seconds
from shardrun.launcher.hardware import load_hardware
from shardrun.slurm.allocation import current_allocation
from shardrun.slurm.partitions import Partition, parse_gres, parse_sinfo, without_reserved
from shardrun.slurm.quantities import format_time, parse_time
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError
from support.gpus import fake_torch
from support.models.workloads import facts_of, job_with, workload

HOUR = 3600


def partition(*kinds, **limits):
    """Four nodes of each (GRES, features)."""
    lines = (
        f"n{k}{n}|gpu*|64|1000000|{gres}|{features}|4:00:00|idle"
        for k, (gres, features) in enumerate(kinds)
        for n in range(4)
    )
    nodes, default = parse_sinfo("\n".join(lines))
    return Partition(default, nodes[default], 4 * HOUR, **limits)


A100S = partition(("gpu:a100:8(S:0-1)", "80gb"))


def options(size, where, *overrides, facts=None, hardware=None):
    work = workload(size, *overrides, facts=facts)
    request, plan = choose_request(work, possible_requests(work.job, where, hardware), 4 * HOUR)
    assert plan.fits
    return script_for(work.job, plan, request, 4 * HOUR, fetched=True).options | {"plan": plan}


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        ("(null)", {}),
        ("gpu:4", {"": 4}),
        ("gpu:a100:4(S:0,1)", {"a100": 4}),
        ("gpu:v100:2(S:0),gpu:t4:1(S:1)", {"v100": 2, "t4": 1}),
        ("gpu:1g.10gb:7", {"1g.10gb": 7}),
        ("shard:a40:16(S:0-1),gpu:a40:2,gpumem:no_consume:48G", {"a40": 2}),
        ("gpu:4090:no_consume:2", {"4090": 2}),
    ],
)
def test_gres(text, gpus):
    assert parse_gres(text) == gpus


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("30", 1800),
        ("4:05", 245),
        ("4:00:00", 4 * HOUR),
        ("2-3", 51 * HOUR),
        ("1-0:30", 24.5 * HOUR),
        ("2h", 2 * HOUR),
    ],
)
def test_times(text, seconds):
    assert parse_time(text) == parse_time(format_time(int(seconds))) == seconds


def test_the_time_is_the_partitions_unless_given():
    assert time_limit(job_with(), A100S) == 4 * HOUR
    assert time_limit(job_with(["slurm.time=1:30:00"]), A100S) == 1.5 * HOUR
    with pytest.raises(UserError, match="not a time"):
        time_limit(job_with(["slurm.time=soon"]), A100S)


def test_a_short_job_asks_for_one_gpu_and_its_share_of_the_node():
    asked = options("8b", A100S, facts=facts_of(512))
    assert [asked[key] for key in ("nodes", "gres", "cpus-per-task", "mem")] == [
        "1",
        "gpu:a100:1",
        "8",
        "118750M",
    ]


def test_a_long_job_asks_for_more_gpus_until_it_ends_within_the_limit():
    asked = options("8b", A100S, "train.max_steps=5000", facts=facts_of(2048))
    assert asked["gres"] == "gpu:a100:4"
    assert 2 * HOUR < asked["plan"].rough_seconds < 4 * HOUR


def test_a_large_model_gets_nodes_rather_than_offload():
    asked = options("70b", A100S, "lora=false")
    # At 16 bytes a weight or more, 16 cards of 80 GB have no room left to compute in, and 24 do.
    assert (asked["nodes"], asked["gres"], asked["plan"].offload) == ("3", "gpu:a100:8", "none")


def test_a_total_of_gpus_is_spread_evenly():
    asked = options("1b", A100S, "slurm.gpus=12")
    assert (asked["nodes"], asked["gres"]) == ("2", "gpu:a100:6")


def test_a_partitions_limits_are_kept():
    asked = options("1b", partition(("gpu:a100:8", "x"), min_nodes=2, max_mib_per_core=1000))
    assert (asked["nodes"], asked["mem"]) == ("2", "64000M")


def test_in_a_mixed_partition_a_feature_picks_the_nodes():
    mixed = partition(("gpu:1", "ib,t4"), ("gpu:1", "ib,h100"))
    assert options("8b", mixed, "slurm.gpus=1")["constraint"] == "h100"
    assert options("1b", mixed, "slurm.constraint=t4")["plan"].precision == "fp16"


def test_a_feature_tells_an_h100s_board():
    (requests,) = possible_requests(job_with(["slurm.gpus=4"]), partition(("gpu:h100:4", "ib,pcie")))
    assert {(each.hardware.devices[0].name, each.hardware.nvlink) for each in requests} == {
        ("h100-pcie", False)
    }


def test_cards_that_torch_cannot_use_are_passed_over_or_refused(monkeypatch):
    job = job_with()
    v100s, a100s = possible_requests(job, partition(("gpu:v100:4", "x"), ("gpu:a100:4", "x")))
    fake_torch(monkeypatch)
    assert usable_kinds(job, [v100s, a100s], dry_run=False) == [a100s]
    with pytest.raises(UserError, match="no kernels for v100"):
        usable_kinds(job, [v100s], dry_run=False)
    fake_torch(monkeypatch, cuda=None)
    with pytest.raises(UserError, match="CPU build"):
        usable_kinds(job, [a100s], dry_run=False)
    assert usable_kinds(job, [a100s], dry_run=True) == [a100s]
    assert usable_kinds(job_with(["slurm.container=image.sif"]), [a100s], dry_run=False) == [a100s]


def test_what_a_site_keeps_for_the_system_is_not_counted():
    shown = (
        "NodeName=n00 CPUEfctv=60 CPUTot=64 CoreSpecCount=2 MemSpecLimit=1000 ThreadsPerCore=2\n"
        "NodeName=n01 CPUTot=64 CoreSpecCount=4 ThreadsPerCore=2 Reason=try CoreSpecCount=9\n"
    )
    nodes = without_reserved(A100S.nodes[:3], shown)
    assert [(node.cores, node.memory_mib) for node in nodes] == [(60, 999000), (56, 10**6), (64, 10**6)]


def test_a_mig_slice_is_a_small_device():
    asked = options("1b", partition(("gpu:2g.20gb:3", "(null)")))
    assert (asked["gres"], asked["plan"].memory.capacity) == ("gpu:2g.20gb:1", 19 * 2**30)


def test_an_unknown_gpu_asks_for_hardware():
    unknown = partition(("gpu:z9000:4", "(null)"))
    with pytest.raises(UserError, match=r"'z9000'.*--hardware"):
        options("1b", unknown)
    assert options("1b", unknown, hardware=load_hardware("2xl40s"))["gres"] == "gpu:z9000:2"


def test_the_warning_covers_a_step_and_a_save(tmp_path):
    small, large = (options("8b", A100S, f"lora={lora}")["plan"] for lora in ("true", "false"))
    job = job_with({"output": str(tmp_path)})
    assert 60 < warning_seconds(job, small, 4 * HOUR) < 120
    assert warning_seconds(job, large, 4 * HOUR) > 8e9 * 12 / 200e6
    with pytest.raises(UserError, match=r"Raise slurm\.time"):
        warning_seconds(job, large, 600)
    RunFolder(tmp_path).record("save", seconds=1000)
    assert warning_seconds(job, small, 4 * HOUR) > 1500


def test_an_allocation_is_read_from_the_environment():
    assert current_allocation({}) is None
    variables = {
        "JOB_ID": "31234",
        "JOB_NODELIST": "n[1-3]",
        "JOB_NUM_NODES": "3",
        "JOB_CPUS_PER_NODE": "72(x2),36",
    }
    allocation = current_allocation({f"SLURM_{name}": value for name, value in variables.items()})
    assert (allocation.nodes, allocation.cores_per_node, allocation.port, allocation.needs_srun) == (
        3,
        36,
        21234,
        True,
    )
