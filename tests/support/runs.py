"""Runs for tests: through the real command line, or as real rank processes that skip the imports.

Starting Python and importing the libraries takes ten times as long as a tiny run. `launch` forks its ranks
from a server that has done that once, and gives them the variables that `accelerate launch` would.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from shardrun.ds_configs import preset
from shardrun.launcher.runs.generated_files import free_port
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.run.folder import RunFolder

BIN = Path(sys.executable).parent
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["support.preload"])


def tiny_job(model, data, output, **keys):
    """Keys are dotted, with `__` for the dot."""
    values = {
        "output": str(output),
        "data.eval_size": 0,
        "train.global_batch_size": 5,
        "train.learning_rate": 0.01,
        "execution.precision": "fp32",
    }
    values |= {key.replace("__", "."): value for key, value in keys.items()}
    return load_job(None, values, model=str(model), data=str(data))


@contextmanager
def _server_environment():
    """What the server reads as it starts. Forked ranks must not inherit a pool of threads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
        yield


def in_new_process(function, *arguments):
    """The result of a top-level function, in a process that no earlier test has left anything in."""
    with _server_environment(), ProcessPoolExecutor(1, _FORKS) as pool:
        return pool.submit(function, *arguments).result()


def _rank(environment, arguments, before):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["trainer", *arguments]
    from shardrun.trainer.__main__ import main

    if before:
        before()
    status = main()
    sys.stdout.flush()
    os._exit(status)


def start(job, backend="single", ranks=1, offload="none", stop_at=None, before=None, scored=False):
    """`before` is a top-level function that each rank calls first."""
    run = RunFolder.of(job)
    job_file = run.path.with_name(f".{run.path.name}.json")  # Hidden, in case that folder is the data.
    job_file.write_text(json.dumps(job.to_dict()))
    shared = dict(os.environ, OMP_NUM_THREADS="1", PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}")
    if backend.startswith("zero"):
        file = job.execution.deepspeed_config or run.path.with_name(f"{run.path.name}-deepspeed.json")
        if not job.execution.deepspeed_config:
            file.write_text(json.dumps(preset(backend, offload)))
        shared |= {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(file)}
    elif backend == "fsdp":
        shared |= {
            "ACCELERATE_USE_FSDP": "true",
            "FSDP_VERSION": "2",
            "FSDP_OFFLOAD_PARAMS": str(offload != "none"),
        }
    if backend != "single":
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    arguments = [str(job_file), *(["--stop-at-step", str(stop_at)] if stop_at else [])]
    arguments += ["--score-at-stop"] * scored
    processes = []
    for rank in range(ranks):
        own = {} if backend == "single" else {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        processes.append(_FORKS.Process(target=_rank, args=(shared | own, arguments, before), daemon=False))
        with _server_environment():
            processes[-1].start()
    return processes


def finish(processes, seconds=240):
    """The ranks' exit statuses."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    late = [process for process in processes if process.is_alive()]
    for process in late:
        process.kill()
    assert not late, "ranks were still running"
    return [process.exitcode for process in processes]


def launch(job, backend="single", ranks=1, **options):
    """Runs to the end or to `stop_at`, and insists that it went well."""
    run = RunFolder.of(job)
    statuses = finish(start(job, backend, ranks, **options))
    assert statuses == [0] * ranks, run.read_status().get("error") or run.rank_log(0).read_text()[-3000:]
    assert (run.read_status()["backend"], run.read_status()["world_size"]) == (backend, ranks)
    return run


def _skip_export(before):
    from shardrun.trainer.engine import rank

    patch = pytest.MonkeyPatch()
    patch.setattr(rank, "write_final", lambda *_: None)
    patch.setattr(rank, "write_report", lambda _, file: file.touch())
    if before:
        before()


def train_only(job, backend="single", ranks=1, before=None, **options):
    """Like `launch`, with every step, evaluation and checkpoint, but without the export and the report.

    Those are a fifth of a tiny run, so tests that compare only curves leave them out.
    """
    return launch(job, backend, ranks, before=partial(_skip_export, before), **options)


def failure(job, backend="single", ranks=1, **options):
    """Runs, insists that it fails, and returns the error in its status."""
    assert 0 not in finish(start(job, backend, ranks, **options))
    status = RunFolder.of(job).read_status()
    assert status["state"] == "failed"
    return status["error"]


def shardrun(*words, **options):
    command = [str(BIN / "shardrun"), *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def curve(run, key="loss"):
    steps = run.events("step")
    assert [event["step"] for event in steps] == list(range(1, len(steps) + 1))
    return [event[key] for event in steps]


def assert_same_curve(run, expected, tolerance=1e-4):
    for key in ("loss", "grad_norm"):
        assert curve(run, key) == pytest.approx(curve(expected, key), rel=tolerance), key
    for key in ("learning_rate", "tokens", "labels"):
        assert curve(run, key) == curve(expected, key), key


def final_weights(run):
    from safetensors.torch import load_file

    (file,) = run.final.glob("*.safetensors")
    return load_file(file)


def assert_same_weights(weights, expected, tolerance=1e-4):
    assert weights.keys() == expected.keys()
    for name, values in expected.items():
        assert weights[name].shape == values.shape, name
        assert (weights[name] - values).abs().max() <= tolerance, name
