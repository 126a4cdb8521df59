"""Full and read-only disks, which are small tmpfs mounts of the tests' own."""

import shutil
import subprocess
import sys
from functools import partial

import pytest

from shardrun.launcher.runs.supervising import supervise
from shardrun.trainer.checkpoint.folder import checkpoint_path, saved_steps
from shardrun.trainer.run.folder import RunFolder
from support.commands import contents, refusal, succeeds
from support.ranks import faults
from support.runs import assert_same_curve, failure, launch, tiny_job


@pytest.fixture
def disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("needs root, to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk, spare_bytes=0):
    with (disk / "filler").open("ab") as file:
        file.write(bytes(shutil.disk_usage(disk).free - spare_bytes))


@pytest.fixture(scope="module")
def job_in(tiny_llama, chats):
    keys = {"train__max_steps": 6, "checkpoint__every": 2, "data__eval_size": 2, "lora__r": 2}
    return lambda output: tiny_job(tiny_llama, chats, output, eval__every=6, **keys)


@pytest.fixture(scope="module")
def whole(job_in, tmp_path_factory):
    return launch(job_in(tmp_path_factory.mktemp("whole") / "run"))


def test_a_disk_that_fills_between_saves_is_named_and_the_run_resumes(job_in, whole, disk):
    job = job_in(disk / "run")
    run = RunFolder.of(job)
    error = failure(job, before=partial(faults.fill_disk, disk, checkpoint_path(run, 2)))
    assert ("the disk is full" in error, "Traceback" in error, "Cannot save" in error) == (
        True,
        False,
        False,
    ), error
    assert saved_steps(run) == [2]
    fill(disk)
    assert "Free some space" in refusal("train", run.job_file)
    (disk / "filler").unlink()
    assert_same_curve(launch(job), whole)


def test_ranks_that_could_report_nothing_are_not_said_to_lack_memory(disk):
    run = RunFolder(disk / "run")
    program = (
        "import os, sys\nfrom pathlib import Path\nfrom shardrun.trainer.run.folder import RunFolder\n"
        "RunFolder(Path(sys.argv[1])).update_status(pid=os.getpid())\n"
        "with open(sys.argv[2], 'wb') as file: file.write(bytes(2**22))"
    )
    failed = supervise(run, [sys.executable, "-c", program, str(run.path), str(disk / "filler")], 60)
    assert ("the disk is full" in failed.message, "memory" in failed.message) == (True, False)


def test_commands_on_a_read_only_disk_name_it(whole, disk, tmp_path):
    run = RunFolder(shutil.copytree(whole.path, disk / "run"))
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    for words in (
        ["eval", run.path],
        ["export", run.path, "--merge"],
        ["export", whole.path, "--out", disk / "ex"],
        ["report", run.path],
        ["train", run.job_file],
    ):
        assert "Read-only file system" in refusal(*words)
    assert "finished" in succeeds("status", run.path)
    succeeds("export", run.path, "--out", tmp_path / "elsewhere")


@pytest.mark.parametrize("spare_pages", [0, 3, 6])
def test_commands_on_a_full_disk_name_it_and_leave_the_earlier_export(whole, disk, spare_pages):
    """The disk fills before the weights, in the weights' file, or in the tokenizer's."""
    run = RunFolder(shutil.copytree(whole.path, disk / "run"))
    succeeds("export", run.path, "--out", disk / "ex", "--checkpoint", 4)
    fill(disk, spare_pages * 4096)
    before = contents(disk)
    for words in (
        ["eval", run.path],
        ["export", run.path, "--out", disk / "ex"],
        ["export", run.path, "--merge"],
    ):
        assert " full" in refusal(*words)
    assert contents(disk) == before
