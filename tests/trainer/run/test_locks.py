"""Locks on a file system without flock, such as Lustre, whose holders die on other nodes."""

import errno
import fcntl
import multiprocessing
import os
import signal
import threading
import time

import pytest

from shardrun.trainer.run import file_lock
from shardrun.trainer.run.cache import cached_folder
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.locks import is_locked, take_lock
from shardrun.trainer.util.errors import UserError
from support.runs import wait_for

FORKS = multiprocessing.get_context("fork")
LEASE_SECONDS = 1.5


@pytest.fixture
def without_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(file_lock, "LEASE_SECONDS", LEASE_SECONDS)
    monkeypatch.setattr("shardrun.trainer.run.locks._PATIENCE_SECONDS", 0.1)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def killed_on_another_node(work):
    def run():
        pytest.MonkeyPatch().setattr("socket.gethostname", lambda: "another-node")
        work()

    process = FORKS.Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_a_run_resumes_after_its_holder_died(without_flock, tmp_path):
    run = RunFolder(tmp_path)
    killed_on_another_node(lambda: die(take_lock(run, "ranks")))
    lock = take_lock(run, "ranks")
    assert is_locked(run, "ranks")
    lock.release()
    assert not is_locked(run, "ranks")


def test_a_live_holder_keeps_its_lock_beyond_the_lease(without_flock, tmp_path):
    run = RunFolder(tmp_path)
    lock = take_lock(run, "ranks")
    time.sleep(1.2 * LEASE_SECONDS)
    with pytest.raises(UserError, match="still going"):
        take_lock(run, "ranks")
    lock.release()


def test_a_lease_that_a_power_cut_left_empty_expires(without_flock, tmp_path):
    (tmp_path / ".ranks.lock.lease").touch()
    take_lock(RunFolder(tmp_path), "ranks").release()
    assert not is_locked(RunFolder(tmp_path), "ranks")


def test_a_lock_ends_at_once_with_a_holder_on_this_node_but_not_while_that_is_suspended(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(file_lock, "LEASE_SECONDS", LEASE_SECONDS)
    run, taken = RunFolder(tmp_path), FORKS.Event()
    holder = FORKS.Process(target=lambda: (take_lock(run, "ranks"), taken.set(), time.sleep(60)))
    holder.start()
    try:
        taken.wait()
        os.kill(holder.pid, signal.SIGSTOP)
        with pytest.raises(UserError, match="still going"):
            take_lock(run, "ranks")
        os.kill(holder.pid, signal.SIGCONT)
        time.sleep(0.2)
    finally:
        holder.kill()
    os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)  # It has ended, and nothing has reaped it.
    assert not is_locked(run, "ranks")


def test_a_flock_that_each_node_is_granted_apart_is_not_trusted(without_flock, monkeypatch, tmp_path):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    run = RunFolder(tmp_path / "run")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "another-node")
        lock = take_lock(run, "ranks")
    assert is_locked(run, "ranks")
    with pytest.raises(UserError, match="still going"):
        take_lock(run, "ranks")
    lock.release()


def test_after_a_writer_died_one_of_those_who_wait_fills_the_cache(without_flock, tmp_path):
    key, writes = str(tmp_path), []

    def write(folder):
        writes.append(folder)
        time.sleep(0.2)

    killed_on_another_node(lambda: cached_folder(key, die, "run"))
    threads = [
        threading.Thread(target=cached_folder, args=(key, write, "run"), daemon=True) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    wait_for(lambda: not any(thread.is_alive() for thread in threads), seconds=20)
    assert len(writes) == 1


def test_a_forked_worker_does_not_keep_its_parents_flock(tmp_path):
    run, started = RunFolder(tmp_path), FORKS.Event()
    lock = take_lock(run, "launcher")
    worker = FORKS.Process(target=lambda: (started.set(), time.sleep(60)))
    worker.start()
    try:
        started.wait()
        assert is_locked(run, "launcher")
        lock.release()
        assert not is_locked(run, "launcher")
    finally:
        worker.kill()
