import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardrun.launcher.advice import advise
from shardrun.launcher.hardware.catalogue import catalogue, named_hardware
from shardrun.launcher.hardware.profile import Hardware, Library
from shardrun.launcher.plan_display import memory_bar
from shardrun.launcher.planner import fits_on, make_plan
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Execution
from shardrun.trainer.config.plan import Memory
from shardrun.trainer.fit.device import Host, cards
from support.workloads import facts_of, shape_of, workload

GIB = 2**30
LARGE_HOST = Host(cores=32, memory=400 * GIB)


def plan(size, hardware, *overrides, facts=None, **changes):
    return make_plan(
        workload(size, *overrides, facts=facts), named_hardware(hardware).model_copy(update=changes)
    )


def test_every_execution_key_is_resolved_and_every_choice_has_a_reason():
    values = plan("8b", "8xa100-80gb").model_dump()
    assert all(values[key] != "auto" for key in Execution.model_fields)
    automatic = {key for key, field in Execution.model_fields.items() if field.default == "auto"}
    assert automatic <= set(values["reasons"])


def test_offload_is_the_last_resort_and_needs_host_memory():
    roomy = plan("8b", "a100-80gb", "lora=false", host=LARGE_HOST)
    assert (roomy.fits, roomy.backend, roomy.offload) == (True, "zero2", "optimizer")
    assert not plan("8b", "a100-80gb", "lora=false", host=Host(cores=32, memory=64 * GIB)).fits
    assert not plan("8b", "a100-80gb", "lora=false", "execution.host_memory_limit=64GB", host=LARGE_HOST).fits


def test_without_deepspeed_the_model_is_sharded_by_fsdp():
    assert plan("8b", "8xa100-80gb", "lora=false", libraries={"deepspeed": Library()}).backend == "fsdp"


def test_a_slow_network_makes_recomputing_better_than_gathering():
    job = ("8b", "2x8xa100-40gb", "train.global_batch_size=128", "data.max_length=5120")
    fast, slow = plan(*job, network_gb_per_s=100), plan(*job, network_gb_per_s=1)
    assert fast.backend == "fsdp"
    assert (slow.backend, slow.gradient_checkpointing) == ("ddp", True)


def test_it_warns_when_one_node_would_be_faster():
    assert "execution.nodes=1" in plan("8b", "2x8xa100-80gb", "lora=false", network_gb_per_s=1).warnings[0]


def test_it_warns_of_more_ranks_than_examples():
    assert "8 ranks share steps of 4" in plan("1b", "8xa100-80gb", "train.global_batch_size=4").warnings[0]
    assert plan("1b", "8xa100-80gb", "train.global_batch_size=8").warnings == []


def test_a_pinned_backend_is_kept_and_warned_about():
    work, hardware = workload("8b", "lora=false", "execution.backend=ddp"), named_hardware("8xa100-80gb")
    pinned = make_plan(work, hardware)
    assert (pinned.backend, pinned.fits) == ("ddp", False)
    assert "execution.backend" in pinned.warnings[0]
    assert advise(work, hardware, lambda: shape_of("8b", True))[0].startswith(
        "execution.backend=auto  (learns the same"
    )


def test_a_cpu_has_one_rank_unless_told_and_ranks_divide_its_memory():
    one, two = plan("1b", "cpu-upgrade"), plan("1b", "cpu-upgrade", "execution.processes_per_node=2")
    assert (one.backend, one.world_size, two.backend, two.world_size) == ("single", 1, "ddp", 2)
    assert (one.memory.capacity, two.memory.capacity) == (32 * 10**9, 16 * 10**9)


@pytest.mark.parametrize(
    ("hardware", "overrides", "message"),
    [
        ("2xt4", ["execution.processes_per_node=4"], "has 2 GPUs"),
        ("2x2xt4", ["execution.nodes=3"], "has 2"),
        ("2xt4", ["execution.backend=single", "execution.processes_per_node=2"], "one process"),
        ("2xt4", ["execution.backend=ddp", "execution.offload=optimizer"], "not on ddp"),
    ],
)
def test_pins_that_the_hardware_cannot_meet_are_refused(hardware, overrides, message):
    with pytest.raises(UserError, match=message):
        plan("1b", hardware, *overrides)


def test_steps_and_time_follow_from_the_data():
    planned = plan("8b", "a100-80gb", "train.epochs=3", facts=facts_of(1024))
    assert planned.total_steps == 3 * 1600 // 16
    at_peak_speed = 4 * 7e9 * 3 * 1600 * 1024 / 312e12
    assert at_peak_speed < planned.rough_seconds < 4 * at_peak_speed


@pytest.mark.parametrize(
    ("size", "hardware", "overrides", "longest"),
    [("8b", "t4-small", ["lora=false"], 2048), ("8b", "a10g", [], 32768), ("70b", "a100-80gb", [], 2048)],
)
def test_all_advice_fits_when_typed(size, hardware, overrides, longest):
    work, hardware = workload(size, *overrides, f"data.max_length={longest}"), named_hardware(hardware)
    assert not make_plan(work, hardware).fits
    *changes, other = (
        line.split("  (")[0].split() for line in advise(work, hardware, lambda: shape_of(size, True))
    )
    assert changes
    for words in changes:
        assert make_plan(workload(size, *overrides, f"data.max_length={longest}", *words), hardware).fits
    smallest = named_hardware(other[1])
    assert make_plan(work, smallest).fits
    assert not any(
        fits_on(work, entry) for entry in catalogue() if entry.cost < smallest.cost and entry.kind != "cpu"
    )


def test_the_bar_shows_what_sticks_out():
    parts = {"weights": 20, "gradients": 10, "optimizer": 10, "activations": 6, "overhead": 4, "peak": 50}
    assert memory_bar(Memory(**parts, capacity=100)) == f"[{'W' * 10}GGGGGOOOOOAAA++{'.' * 25}]"
    assert memory_bar(Memory(**parts, capacity=40)).endswith("OO]AAAAAA++++")


@st.composite
def workloads(draw):
    method = draw(
        st.sampled_from(["lora=false", "lora=true", "model.quantization=4bit", "model.quantization=8bit"])
    )
    return workload(
        draw(st.sampled_from(["1b", "8b"])),
        method,
        f"train.optimizer={draw(st.sampled_from(['adamw', 'adamw', 'sgd', 'adafactor']))}",
        f"train.global_batch_size={draw(st.integers(1, 64))}",
        f"execution.gradient_checkpointing={draw(st.sampled_from(['auto', 'true', 'false']))}",
        f"execution.memory_limit={draw(st.sampled_from(['null', '0.7', '20GiB']))}",
        facts=facts_of(draw(st.integers(16, 16384))),
    )


def machine(card, memory_gib, host_gib, gpus, nodes):
    device = cards()[card].device(card).model_copy(update={"memory": memory_gib * GIB})
    return Hardware(
        name=card, devices=[device] * gpus, host=Host(cores=16, memory=host_gib * GIB), nodes=nodes
    )


SIZES = st.tuples(st.integers(2, 60), st.integers(4, 200), st.integers(1, 4), st.integers(1, 2))
CARDS = st.sampled_from(["t4", "a100-80gb"])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(workloads(), CARDS, SIZES, st.integers(0, 3), st.integers(1, 5))
def test_more_memory_or_devices_never_turns_a_fit_into_a_refusal(work, card, sizes, which, more):
    larger = [size + more * (index == which) for index, size in enumerate(sizes)]
    assert make_plan(work, machine(card, *larger)).fits >= make_plan(work, machine(card, *sizes)).fits


@pytest.mark.parametrize("more", [(2, 1), (1, 2)])
def test_more_devices_fit_even_where_one_barely_does(more):
    work = workload("1b", "train.optimizer=adafactor", "train.global_batch_size=1")
    least = make_plan(work, machine("t4", 1, 64, 1, 1)).memory.peak
    work = workload(
        "1b",
        "train.optimizer=adafactor",
        "train.global_batch_size=1",
        f"execution.memory_limit={int(least / 0.92)}B",
    )
    assert make_plan(work, machine("t4", 16, 64, 1, 1)).fits
    assert make_plan(work, machine("t4", 16, 64, *more)).fits


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(workloads(), CARDS, SIZES)
def test_no_plan_exceeds_its_capacity(work, card, sizes):
    hardware = machine(card, *sizes)
    planned = make_plan(work, hardware)
    assert planned.fits == fits_on(work, hardware)
    if planned.fits:
        assert planned.memory.peak < planned.memory.capacity <= sizes[0] * GIB
        assert planned.memory.host < planned.memory.host_capacity <= sizes[1] * GIB
