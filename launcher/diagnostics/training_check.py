"""`shardrun doctor --train`: runs each case, and reports it with the override that avoids its failure."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from shardrun.launcher.cluster.allocation import allocation_to_use, site_of
from shardrun.launcher.diagnostics import doctor
from shardrun.launcher.diagnostics.cases import Case, cases_for
from shardrun.launcher.diagnostics.doctor import Finding
from shardrun.launcher.diagnostics.node_processes import NodeProcesses
from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.planning.ladder import as_overrides
from shardrun.trainer.util.errors import UserError

# If a failure calls for an override of one of these keys, later cases use it, so that they do not repeat the failure.
_CARRIED = ("execution.precision", "execution.attention", "execution.kernels")


def _chosen(cases: list[Case], names: Sequence[str]) -> list[Case]:
    known = [case.name for case in cases]
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"--only: there is no run {unknown[0]!r} here. Choose from {', '.join(known)}.")
    return [case for case in cases if case.name in names or not names]


def _run_cases(
    cases: list[Case], folder: Path, hardware: Hardware, world_size: int, nodes: NodeProcesses
) -> Iterator[Finding]:
    from shardrun.launcher.diagnostics.case_runner import CaseRunner
    from shardrun.launcher.diagnostics.verdict import CaseFailure

    runner = CaseRunner(folder, hardware, world_size, nodes)
    overrides: dict[str, Any] = {}
    for case in cases:
        try:
            with redirect_stdout(sys.stderr):  # Libraries print as they are imported.
                outcome = runner.run(case, overrides)
        except Exception as error:  # A broken library can raise anything, and later cases may not need it.
            outcome = CaseFailure(f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip("."))
        if isinstance(outcome, str):
            yield Finding(
                case.name, "ok", f"{outcome}, with {as_overrides(overrides)}" if overrides else outcome
            )
            continue
        avoid = outcome.avoid or case.avoid
        overrides |= {key: value for key, value in avoid.items() if key in _CARRIED}
        remedy = f"Set {as_overrides(avoid)}." if avoid else "No override avoids this: run `shardrun doctor`."
        yield Finding(case.name, "failed", outcome.detail, f"{remedy} The logs are in {folder / case.name}.")


def check_training(processes: int | None = None, only: Sequence[str] = ()) -> Iterator[Finding]:
    """Run `shardrun doctor --train`, yielding each finding as soon as it is known.

    `processes` is the number of ranks on each node. `only` names the cases to run, and all run if it is empty.
    The runs' temporary folder is kept if a case fails.
    """
    allocation = allocation_to_use()
    hardware = site_of(allocation).hardware()
    processes = processes or doctor.default_processes(hardware)
    if hardware.kind != "cpu" and processes > len(hardware.devices):
        raise UserError(
            f"--processes is {processes}, but a node has {len(hardware.devices)} GPU(s). Lower it."
        )
    cases, world_size = _chosen(cases_for(hardware, processes), only), processes * hardware.nodes

    yield doctor.check_versions()
    yield (driver := doctor.check_local_driver(hardware))
    if driver.state == "failed":
        return
    yield from (found for found in doctor.check_libraries(hardware) if not hardware.has(found.name))
    if world_size > 1:
        yield (all_reduce := doctor.check_all_reduce(hardware, processes))
        if all_reduce.state == "failed":  # Every run on several ranks would wait for its time limit.
            cases = [case for case in cases if case.keys.get("execution.backend") == "single"]

    # The nodes of an allocation share the working directory, and seldom /tmp.
    folder = Path(tempfile.mkdtemp(prefix="shardrun-doctor-", dir=Path.cwd() if allocation else None))
    os.environ.update(SHARDRUN_CACHE=str(folder / "cache"), HF_HUB_OFFLINE="1")
    failed = False
    try:
        with closing(NodeProcesses(allocation, hardware.kind, folder / "nodes.log")) as nodes:
            for finding in _run_cases(cases, folder, hardware, world_size, nodes):
                failed |= finding.state == "failed"
                yield finding
    finally:
        if not failed:
            shutil.rmtree(folder, ignore_errors=True)
