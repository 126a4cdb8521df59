"""Ranks never train on another kind of device than was planned. The GPU's driver is replaced."""

from functools import partial

import pytest

from shardrun.launcher import slurm_steps
from shardrun.launcher.hardware import detect_hardware, load_hardware
from shardrun.launcher.planning.dry_run import plan_only
from shardrun.launcher.runs.site import Site
from shardrun.launcher.runs.training import run_training
from shardrun.trainer.distributed.cuda_support import card_problem
from shardrun.trainer.distributed.device_check import FoundDevice, find_device, first_problem
from shardrun.trainer.run.failure import read_failure
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import Exit, UserError
from support.gpus import H100, V100, fake_driver, fake_torch, old_driver, under_a_launcher
from support.runs import finish, launch, start, tiny_job

OLD_DRIVER = "torch is built for CUDA 13.0, and driver 550.54 runs only up to CUDA 12.4"


@pytest.fixture
def job(tiny_llama, chats, tmp_path):
    return tiny_job(tiny_llama, chats, tmp_path / "run", train__max_steps=1)


def planned_for(job, hardware):
    run = RunFolder.of(job)
    run.write_job(job)
    run.write_plan(plan_only(job, load_hardware(hardware)))
    return run


@pytest.mark.parametrize(("backend", "ranks"), [("single", 1), ("ddp", 2)])
def test_a_run_that_was_planned_for_a_gpu_is_refused_with_the_cause(job, backend, ranks):
    run = planned_for(job, "h100")
    statuses = finish(start(job, backend, ranks, before=partial(under_a_launcher, old_driver)))
    assert statuses == [Exit.REFUSED] * ranks
    assert (read_failure(run).kind, run.events("step")) == ("refused", [])
    assert OLD_DRIVER in run.read_status()["error"]


def test_by_hand_and_without_a_plan_one_bad_node_stops_all_ranks(job):
    statuses = finish(start(job, "ddp", 2, before=partial(old_driver, on_rank=1)), seconds=90)
    run = RunFolder.of(job)
    assert statuses == [Exit.REFUSED] * 2
    assert f"finds none on bad-node. {OLD_DRIVER}" in run.rank_log(0).read_text()
    assert read_failure(run) is None, "without a launcher, the folder may be another run's"


def test_a_plan_that_names_no_device_still_runs(job):
    run = planned_for(job, "h100")
    run.write_plan(run.read_plan().model_copy(update={"device": None}))
    assert launch(job).read_status()["state"] == "finished"


@pytest.mark.parametrize(
    ("driver", "build", "visible", "planned", "words"),
    [
        ({}, {"cuda": None}, None, "cuda", "is a CPU build"),
        ({}, {}, "0", "cuda", OLD_DRIVER),
        ({"cuda": 13000}, {}, "", "cuda", "CUDA_VISIBLE_DEVICES= hides every GPU"),
        ({"cuda": 13000}, {}, "3", "cuda", "CUDA_VISIBLE_DEVICES=3 hides every GPU"),
        ({"cuda": 13000, "count": 0}, {}, None, "cuda", "No working GPU driver lists a GPU"),
        ({"cuda": 13000}, {}, None, "cuda", "CUDA does not start"),
        ({}, {"card": V100, "count": 2}, None, "cuda", "no kernels for Tesla V100"),
        ({}, {"card": H100}, "0", "cuda", "2 ranks were started there, but torch finds 1 GPU"),
        ({}, {"card": H100}, None, "cpu", "planned for the CPU, but would use a GPU"),
    ],
)
def test_each_cause_is_named(monkeypatch, driver, build, visible, planned, words):
    fake_driver(monkeypatch, **driver)
    fake_torch(monkeypatch, **build)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert words in find_device(planned, local_rank=1, distributed=True).problem


def test_nodes_with_and_without_gpus_do_not_mix():
    found = [FoundDevice("n1", "cuda", None), FoundDevice("n2", "cpu", None)]
    assert "a GPU on n1, but none on n2" in first_problem(found)
    assert first_problem(found[:1] * 2) is None


@pytest.mark.parametrize(
    ("architectures", "capability", "runs"),
    [
        (["sm_80", "sm_86"], (8, 9), True),
        (["sm_86"], (8, 0), False),
        (["sm_90"], (10, 0), False),
        (["sm_90", "compute_90"], (10, 0), True),
        (["sm_100"], (10, 3), True),
        (["sm_100a"], (10, 3), False),
        ([], (7, 0), False),
        ([], (7, 5), True),
    ],
)
def test_which_code_runs_on_which_card(monkeypatch, architectures, capability, runs):
    fake_torch(monkeypatch)
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: architectures)
    assert (card_problem("a card", capability) is None) == runs


@pytest.mark.parametrize("debug", [False, True])
def test_the_launcher_refuses_before_it_starts_a_rank(job, monkeypatch, debug):
    plan_only(job, load_hardware("h100"))  # Imports the libraries, which must see the real torch.
    fake_driver(monkeypatch)
    fake_torch(monkeypatch)
    with pytest.raises(UserError, match=OLD_DRIVER):
        run_training(job, Site(), debug=debug)
    assert not RunFolder.of(job).path.exists()


def test_a_slurm_job_fails_at_its_start_on_a_card_without_kernels(job, monkeypatch):
    run = planned_for(job, "v100")
    fake_driver(monkeypatch, V100, cuda=13000)
    fake_torch(monkeypatch, card=V100)
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "g3"}.items():
        monkeypatch.setenv(name, value)
    assert slurm_steps.begin(run) == Exit.REFUSED
    assert all(words in run.read_status()["error"] for words in ("g3", "no kernels", "CUDA 12.6"))


def test_a_cpu_wheel_beside_a_gpu_plans_for_the_cpu_and_says_why(job, monkeypatch):
    fake_driver(monkeypatch)
    fake_torch(monkeypatch, cuda=None)
    plan = plan_only(job, detect_hardware())
    assert plan.device == "cpu"
    assert any("is a CPU build" in warning for warning in plan.warnings)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert detect_hardware().gpu_problem is None
