"""A run may lie among its own data, and its name may hold anything."""

import shutil

import pytest

from shardrun.trainer.run.folder import RunFolder
from support.commands import succeeds
from support.preparing import prepared
from support.runs import curve
from support.tiny import write_rows

NAME = "red\x1b[31m\x1b]0;title\x07"
SHOWN = "red\\x1b[31m\\x1b]0;title\\x07"


@pytest.fixture(scope="module")
def run(tiny_llama, chats, tmp_path_factory):
    """Was stopped and resumed inside the folder that is its `data.train`."""
    data = tmp_path_factory.mktemp("data")
    shutil.copy(chats, data)
    words = ["train", "--model", tiny_llama, "--data", data, f"output={data / NAME}", "train.max_steps=2"]
    succeeds(*words, "--stop-at-step", 1)
    succeeds(*words)
    return RunFolder(data / NAME)


def test_runs_and_exports_are_not_read_as_data(run, tiny_llama, tmp_path):
    data = run.path.parent
    succeeds("export", run.path, "--out", data / "shipped")
    assert len(curve(run)) == 2
    for source in (data, f"{data}/**/*.json*"):
        assert len(prepared(tiny_llama, source)[1].train) == 11
    copy = shutil.copytree(data, tmp_path / "data")
    write_rows(copy / "final" / "status.json", [{"text": "a file of the user's, whatever its name"}])
    assert len(prepared(tiny_llama, copy)[1].train) == 12


def test_a_run_may_share_the_very_folder_of_its_data(tiny_llama, chats, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    shutil.copy(chats, data)
    words = ["train", "--model", tiny_llama, "--data", data, f"output={data}", "train.max_steps=2"]
    succeeds(*words, "--stop-at-step", 1)
    succeeds(*words)
    assert [start["step"] for start in RunFolder(data).events("start")] == [0, 1]


def test_terminal_escapes_in_a_name_are_shown_as_text(run, tmp_path):
    other = shutil.copytree(run.path, tmp_path / "other")
    for shown in [
        succeeds("status", run.path),
        succeeds("report", run.path),
        succeeds("report", run.path, other, "--out", tmp_path / "both.html"),
        succeeds("export", run.path),
        (run.final / "README.md").read_text(),
    ]:
        assert SHOWN in shown
        assert not set(shown) & set("\x1b\x07")
