"""A sweep on a real Slurm cluster, which goes on with no process of the command's."""

import json

import pytest

from shardrun.launcher.sweeps.folder import SweepFolder
from shardrun.launcher.sweeps.status import sweep_status
from shardrun.trainer.run.folder import RunFolder
from support.cluster import running_cluster, slurm
from support.commands import refusal, succeeds
from support.runs import assert_same_curve, launch, wait_for
from support.tiny import write_chats

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def test_rounds_follow_each_other_as_jobs_after_a_stop_and_without_a_cancelled_run(
    tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    sweep = SweepFolder(tmp_path / "a 'b' $(touch ran)")
    words = ["sweep", "--model", tiny_llama, "--data", write_chats(tmp_path / "chats.jsonl"), "--submit"]
    words += ["train.learning_rate=[1e-4,1e-2,1e-3]", "train.max_steps=9", "execution.precision=fp32"]
    words += ["slurm.sbatch={cpus-per-task: 1, mem: 3G}", f"output={sweep.path}"]
    with running_cluster(nodes=2):
        succeeds(*words)
        assert "still going" in refusal(*words)
        assert "stopped" in succeeds("stop", sweep.path).splitlines()[0]
        wait_for(lambda: not slurm("squeue", "--noheader"))

        succeeds(*words)
        slurm("scancel", sweep.run(2).read_status()["slurm_job_id"])
        wait_for(lambda: sweep_status(sweep)["state"] not in ("queued", "running"), 400)
        found = json.loads(succeeds("status", sweep.path, "--json"))
    assert [run["state"] for run in found["runs"]] == ["stopped", "finished", "failed"], found
    assert (found["runs"][0]["step"], found["best"]["overrides"]) == (1, {"train.learning_rate": 0.01})
    winner = RunFolder.open(found["best"]["output"])
    assert_same_curve(winner, launch(winner.read_job().updated({"output": str(tmp_path / "alone")})))
    assert not list(tmp_path.rglob("ran"))
