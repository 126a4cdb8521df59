import os
import shutil
from pathlib import Path

from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder
from torch.utils.cpp_extension import get_default_build_root

from shardrun.trainer.backends.build_locks import compiling
from support.runs import launch, tiny_job


def leave_lock(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lock").touch()
    return folder / "lock"


def test_a_zero_run_starts_after_one_was_killed_while_compiling(tiny_llama, chats, tmp_path, monkeypatch):
    name, root = ShareMemCommBuilder.NAME, tmp_path / "extensions"
    # Starting from the op that is built already saves half a minute of compiling.
    for built in Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root()).rglob(name):
        shutil.copytree(built, root / name, dirs_exist_ok=True)
    lock = leave_lock(root / name)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(root))
    run = launch(tiny_job(tiny_llama, chats, tmp_path / "run", train__max_steps=1), "zero1", 2)
    assert run.read_status()["state"] == "finished"
    assert not lock.exists()


def test_the_locks_of_a_live_rank_and_of_other_libraries_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    foreign = leave_lock(tmp_path / "other")
    with compiling({"cpu_adam"}):
        live = leave_lock(tmp_path / "cpu_adam")
        with compiling({"cpu_adam"}):
            assert live.exists()
    with compiling({"cpu_adam"}):
        assert not live.exists()
    assert foreign.exists()
