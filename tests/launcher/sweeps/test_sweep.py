"""Sweeps of real runs, whose ranks are forked, and the choices between rounds."""

import json
import shutil
import threading
from fractions import Fraction

import pytest

from shardrun.launcher.hardware import load_hardware
from shardrun.launcher.runs import training
from shardrun.launcher.runs.preflight import preflight
from shardrun.launcher.runs.site import Site
from shardrun.launcher.sweeps import gpus
from shardrun.launcher.sweeps.folder import SweepFolder
from shardrun.launcher.sweeps.grid import load_grid
from shardrun.launcher.sweeps.rounds import Standing, choose_round
from shardrun.launcher.sweeps.status import stop_sweep
from shardrun.trainer.run.folder import RunFolder
from support import commands
from support.combinations import slow
from support.commands import command, contents, refusal, succeeds
from support.gpus import fake_driver
from support.runs import curve, final_weights, finish, launch, start, tiny_job, wait_for
from support.tiny import write_chats

STEPS = 18
GRID = ["train.learning_rate=[1e-4,1e-3,1e-2]", "lora.r=[2,4,8]"]


@pytest.fixture(scope="module")
def words(tiny_llama, tmp_path_factory):
    # Enough for one pass. Runs that overfit change places late, which no early stopping can foresee.
    rows = write_chats(tmp_path_factory.mktemp("rows") / "chats.jsonl", rows=80)
    keys = [
        f"train.max_steps={STEPS}",
        "train.global_batch_size=4",
        "data.eval_size=8",
        "execution.precision=fp32",
    ]
    return ["--model", tiny_llama, "--data", rows, *keys, "eval.every=9", "eval.best=loss"]


def status_of(folder):
    return json.loads(succeeds("status", folder, "--json"))


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_nine_runs_find_the_grids_winner_and_its_curve_although_killed_midway(words, tmp_path, monkeypatch):
    sweep, output, real = ["sweep", *words, *GRID, f"output={tmp_path}"], tmp_path, commands._supervise_forked

    def killed_in_the_second_round(run, arguments, *others):
        if arguments[-1] != str(STEPS // 3):
            return real(run, arguments, *others)
        (rank,) = start(run.read_job())
        wait_for(lambda: len(run.events("step")) > STEPS // 9)
        rank.kill()
        finish([rank])
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(commands, "_supervise_forked", killed_in_the_second_round)
        command(*sweep)
    assert status_of(output)["state"] == "failed"
    assert "holds another sweep: train.max_steps" in refusal(*sweep, "train.max_steps=19")
    assert "it swept train.learning_rate=[0.0001,0.001,0.01]" in refusal(*sweep, "lora.r=[2,4]")

    assert "The best is" in succeeds(*sweep)
    found = status_of(output)
    assert sorted(run["step"] for run in found["runs"]) == [2] * 6 + [6] * 2 + [STEPS]
    winner = RunFolder.open(found["best"]["output"])
    alone = launch(winner.read_job().updated({"output": str(tmp_path.with_name("alone"))}))
    assert (curve(winner), winner.evaluations()) == (curve(alone), alone.evaluations())
    assert all(value.equal(final_weights(alone)[name]) for name, value in final_weights(winner).items())
    report = json.loads(succeeds("report", output, "--json"))
    assert [run["scores"]["eval.loss"] for run in report["runs"]] == [run["score"] for run in found["runs"]]
    assert "holds a sweep" in refusal("train", *words, f"output={output}")

    succeeds(*sweep, "--all")
    whole = status_of(output)
    assert {run["step"] for run in whole["runs"]} == {STEPS}
    assert min(whole["runs"], key=lambda run: run["score"]) == whole["best"] == found["best"]


def test_failed_runs_are_left_out_and_two_gpus_take_two_runs_at_once(words, tmp_path, monkeypatch):
    both, seen, real = threading.Barrier(2, timeout=60), [], commands._supervise_forked
    cpu = Site().detect().devices[0]

    def side_by_side(run, arguments, *others):
        seen.append(arguments[1])
        if len(seen) <= 2:
            both.wait()
        return real(run, arguments, *others)

    monkeypatch.setattr(commands, "_supervise_forked", side_by_side)
    monkeypatch.setattr(gpus, "free_gpus", lambda _: {"GPU-a": cpu, "GPU-b": cpu})
    grid = [
        "lora.targets=[[q_proj],[no_such]]",
        "train.learning_rate=[1e30,1e-2]",
        "execution.backend=single",
    ]
    said = succeeds("sweep", *words, *grid, "train.max_steps=45", f"output={tmp_path}")
    found = status_of(tmp_path)
    assert [run["state"] for run in found["runs"]] == ["failed", "finished", "failed", "failed"]
    assert "not finite" in found["runs"][0]["error"]
    assert "goes on without run-3" in said and "no module 'no_such'" in said
    assert seen == [f"CUDA_VISIBLE_DEVICES={names}" for names in ("GPU-a", "GPU-b", "GPU-a,GPU-b")]


def test_stop_saves_the_live_run_and_starts_no_more(words, tmp_path):
    def stop_it():
        wait_for(lambda: RunFolder(tmp_path / "run-1").events("step"))
        stop_sweep(SweepFolder(tmp_path), wait=True)

    sweep = ["sweep", *words, "lora.r=[2,4]", f"output={tmp_path}"]
    stopper = threading.Thread(target=stop_it)
    stopper.start()
    assert command(*sweep, "train.max_steps=90000").status == 3
    stopper.join()
    found = status_of(tmp_path)
    assert (found["state"], [run["state"] for run in found["runs"]]) == (
        "stopped",
        ["stopped", "not started"],
    )
    (tmp_path / "run-1/notes.txt").write_text("mine")
    succeeds(*sweep, "train.max_steps=1", "--restart")
    assert [run["step"] for run in status_of(tmp_path)["runs"]] == [1, 1]
    assert (tmp_path / "run-1/notes.txt").exists()


def test_a_run_gets_the_fewest_gpus_that_hold_it_and_spare_ones_are_shared(
    tiny_llama, chats, tmp_path, monkeypatch
):
    fake_driver(monkeypatch, count=8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,4,5")
    monkeypatch.setattr(Site, "detect", lambda _: load_hardware("4xh100-80gb"))
    pool = gpus.GpuPool(Site())
    job = tiny_job(tiny_llama, chats, tmp_path)
    needs = [
        pool.needed_by(preflight(job.updated({"execution.processes_per_node": n}), None))
        for n in ("auto", 3, 8)
    ]
    assert needs == [1, 3, None]
    first, second = pool.take(1, waiting=9), pool.take(3, waiting=8)
    assert (list(first.gpus), list(second.gpus)) == (["GPU-2"], ["GPU-3", "GPU-4", "GPU-5"])
    assert (pool.take(1, waiting=7), pool.take(None, waiting=7)) == (None, None)
    pool.give_back(second)
    pool.give_back(first)
    assert [len(pool.take(1, waiting).gpus) for waiting in (2, 1)] == [2, 2]
    assert training.plan_with_fallback(preflight(job, None), first.hardware()).world_size == 1


def test_the_better_third_goes_on_and_the_next_best_takes_a_failed_ones_place():
    scores = [0.5, None, 0.9, 0.1, 0.9, 0.7, 0.3]
    runs = [Standing(index, 90, {10: score}, False, None) for index, score in enumerate(scores)]
    chosen = choose_round(runs, [], greater_is_better=True, stops_early=True)
    assert (chosen.share, chosen.pending) == (Fraction(1, 3), [2, 4, 5])
    assert choose_round(runs, [6], greater_is_better=False, stops_early=True).pending == [3, 0, 5]
    alone = choose_round(runs[:3], [], greater_is_better=False, stops_early=True)
    assert (alone.share, alone.pending) == (1, [0])


def test_a_key_that_takes_a_list_is_swept_as_a_list_of_lists():
    fixed = [
        "train.betas=[0.8,0.9]",
        "data.columns.prompt=[a,b]",
        "data.system=[INST] one, two",
        "eval.hooks=[bleu]",
    ]
    grid = load_grid(None, [*fixed, "lora.targets=[[q,k],[v]]", "model.name=[a/b,c/d]"], data="e/f")
    assert [(job.lora.targets, job.model.name) for job in grid.jobs] == [
        (["q", "k"], "a/b"), (["q", "k"], "c/d"), (["v"], "a/b"), (["v"], "c/d"),
    ]  # fmt: skip
    assert {(job.train.betas, job.data.system) for job in grid.jobs} == {((0.8, 0.9), "[INST] one, two")}
    assert grid.output.name.startswith("sweep_causal-lm_")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["lora.targets=[q_proj,v_proj]"], "list of lists"),
        (["lora.r=[2,0]"], "lora.r should be greater"),
        (["lora.r=[2,2]"], "lists 2 twice"),
        (["lora.r=[]"], "nothing to try"),
        (["eval.best=[loss,perplexity]"], "must be the same"),
        (["lora.r=[2,4]", "eval.best=null", "data.eval_size=0"], "needs rows to score"),
        (["lora.r=[2,4]", "data.train=absent.jsonl"], "absent.jsonl"),
    ],
)
def test_a_sweep_that_cannot_work_leaves_no_folder(words, tmp_path, given, cause):
    assert cause in refusal("sweep", *words, *given, f"output={tmp_path / 'sweep'}")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize("finished", [True, slow(False)])
def test_a_sweep_is_refused_once_its_data_has_changed(tiny_llama, tmp_path, finished):
    rows, output = write_chats(tmp_path / "chats.jsonl", rows=12), tmp_path / "sweep"
    keys = ["train.max_steps=1", "data.eval_size=2", "lora.r=[2,4]", f"output={output}", "--all"]
    sweep = ["sweep", "--model", tiny_llama, *keys, "--data"]
    succeeds(*sweep, rows)
    if not finished:  # As if it had been stopped before its second run began.
        shutil.rmtree(output / "run-2")
    assert "other examples" in refusal(*sweep, write_chats(tmp_path / "other.jsonl", rows=13))
    assert "missing.jsonl" in refusal(*sweep, tmp_path / "missing.jsonl")
    assert "The best is" in succeeds(*sweep, rows.rename(tmp_path / "moved.jsonl"))
    write_chats(tmp_path / "moved.jsonl", rows=13)
    assert "other examples" in refusal(*sweep, tmp_path / "moved.jsonl")


def test_a_sweep_does_not_adopt_a_run_of_the_users(words, tiny_llama, chats, tmp_path):
    launch(tiny_job(tiny_llama, chats, tmp_path / "run-1", train__max_steps=1))
    before = contents(tmp_path)
    for flags in ([], ["--restart"]):
        assert "is not this sweep's" in refusal("sweep", *words, *GRID, f"output={tmp_path}", *flags)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "axis", ["train.seed=[1,2]", slow("lora.fresh=[true,false]"), slow("lora.fresh=[false,true]")]
)
def test_all_of_a_sweeps_runs_begin_from_the_same_adapter(tiny_llama, chats, tmp_path, axis):
    parent, output = (
        launch(tiny_job(tiny_llama, chats, tmp_path / "sft", train__max_steps=1)),
        tmp_path / "sweep",
    )
    keys = ["train.max_steps=1", "data.eval_size=2", axis, f"output={output}", "--all"]
    sweep = ["sweep", "--model", parent.final, "--data", chats, *keys]
    succeeds(*sweep)
    shutil.rmtree(output / "run-2")
    succeeds(*sweep)
    shutil.rmtree(output / "run-2")
    launch(parent.read_job().updated({"train.max_steps": 2}))
    assert "adapter_model.safetensors has changed" in refusal(*sweep)
