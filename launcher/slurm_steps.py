"""What `job.sbatch` runs: `begin` once, `ranks` on each node, and `end` once, at every start of the job."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from shardrun.launcher import requeueing
from shardrun.launcher.claiming import Claim
from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.requeueing import Ending, PlannedFor
from shardrun.launcher.run_files import launch_command, write_run_files
from shardrun.launcher.slurm_runs import slurm_log, stop_was_asked
from shardrun.launcher.supervising import ranks_environment, unexplained
from shardrun.slurm.script import Next
from shardrun.trainer.config.errors import Exit, UserError
from shardrun.trainer.config.failure import Failure, clear_failure, read_failure
from shardrun.trainer.config.run_folder import RunFolder


def _say(text: str) -> None:
    print(f"[job {os.environ['SLURM_JOB_ID']}] {text}", flush=True)


def _fail(run: RunFolder, message: str, status: Exit = Exit.FAILED) -> Exit:
    run.update_status(state="failed", stage=None, error=message)
    _say(f"error: {message}")
    return status


def _this_allocation() -> Hardware:
    from shardrun.launcher.hardware.detection import detect_hardware
    from shardrun.launcher.hardware.profile import on_nodes

    return on_nodes(detect_hardware(), int(os.environ["SLURM_JOB_NUM_NODES"]))


def _plan_again(run: RunFolder, hardware: Hardware, out_of_memory: bool = False) -> bool:
    """False when memory ran out and no plan uses less."""
    from shardrun.launcher.planning import print_plan, require_fit
    from shardrun.launcher.preflight import preflight
    from shardrun.launcher.training import leaner_plan, plan_with_fallback

    job, earlier = run.read_job(), run.read_plan()
    if job.execution.nodes not in ("auto", hardware.nodes):
        _say(f"The allocation has {hardware.nodes} node(s), so execution.nodes becomes auto.")
        job = job.updated({"execution.nodes": "auto"})
    checked = preflight(job, None)
    plan = (
        leaner_plan(checked, hardware, earlier)
        if out_of_memory and earlier
        else plan_with_fallback(checked, hardware)
    )
    if plan is None:
        return False
    require_fit(plan)
    print_plan(plan, brief=True)
    write_run_files(run, checked.job, plan)
    return True


def begin(run: RunFolder) -> int:
    """Claims the run for this job, and plans again if the allocation is not the one that was planned for."""
    job_id = os.environ["SLURM_JOB_ID"]
    with Claim(run) as claim:
        claim.take()  # A refusal here leaves the status alone: it is another job's.
        run.stop_file.unlink(missing_ok=True)
        if stop_was_asked(run, job_id):
            run.update_status(state="stopped", stage=None)
            return Exit.STOPPED
        clear_failure(run)
        step = run.read_status().get("step", 0)
        run.update_status(
            state="running", stage="starting", error=None, slurm_job_id=job_id, step=step, pid=None
        )
    record = requeueing.started(requeueing.read_record(run), job_id, requeueing.progress(run))
    requeueing.write_record(run, record)
    if record.idle_starts >= requeueing.IDLE_STARTS:
        return _fail(
            run,
            f"The job started {record.idle_starts} times and saved no progress, so it is not requeued again. "
            "Lower checkpoint.every, or use a partition with less preemption.",
        )
    hardware = _this_allocation()
    _say(f"Starting on {hardware.name}.")
    if record.planned_for and record.planned_for.kind.startswith("cuda") and hardware.kind == "cpu":
        return _fail(
            run,
            "The job was given GPUs, but torch finds none on the node. Run `shardrun doctor` there, "
            "and check slurm.setup.",
            Exit.REFUSED,
        )
    if not (record.planned_for and record.planned_for.is_like(PlannedFor.of(hardware)) and run.read_plan()):
        try:
            _plan_again(run, hardware)
        except UserError as error:
            return _fail(run, str(error), Exit.REFUSED)
        requeueing.write_record(run, record.model_copy(update={"planned_for": PlannedFor.of(hardware)}))
    return Exit.DONE


def _kernel_caches() -> dict[str, str]:
    """On the node's own disk: on a shared one, nodes would fight over them, and may differ in their CPUs."""
    folder = Path(os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir()) / f"shardrun-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # Code is loaded from there, so it must not be another user's.
        folder = Path(tempfile.mkdtemp(prefix="shardrun-", dir=folder.parent))
    return {"TRITON_CACHE_DIR": str(folder / "triton"), "TORCH_EXTENSIONS_DIR": str(folder / "extensions")}


def ranks(run: RunFolder, address: str, port: str, *arguments: str) -> int:
    """This node's `accelerate launch`."""
    node, plan = int(os.environ["SLURM_NODEID"]), run.read_plan()
    if plan is None:
        raise UserError(
            f"Node {node} cannot read {run.plan_file}. Put `output` on a disk that all nodes share."
        )
    if node >= plan.nodes:
        return Exit.DONE
    terminated = []

    def note(*_: object) -> None:
        terminated.append(True)
        run.stop_file.touch()

    signal.signal(signal.SIGTERM, note)
    command = [*launch_command(run, plan, node, address, port), *arguments]
    print(f"$ {shlex.join(command)}", flush=True)
    status = subprocess.run(
        command, env=_kernel_caches() | ranks_environment(), stdin=subprocess.DEVNULL
    ).returncode
    # Accelerate fails after a TERM even when its ranks saved, and srun would then kill the other nodes' too.
    return Exit.DONE if terminated or status == 0 else Exit.FAILED


def _after_time_limit(run: RunFolder) -> str | None:
    """Why the job should not go on, if it keeps reaching its limit for nothing."""
    record = requeueing.read_record(run)
    if requeueing.progress(run) != record.progress:
        return None
    record.idle_time_limits += 1
    requeueing.write_record(run, record)
    if record.idle_time_limits < requeueing.IDLE_TIME_LIMITS:
        return None
    return (
        f"The job reached its time limit {record.idle_time_limits} times without progress, so it is not "
        "requeued again. Raise slurm.time, or slurm.warning if a save was cut short."
    )


def end(run: RunFolder, signal_name: str, job_state: str) -> int:
    status, failure = run.read_status(), read_failure(run)
    interruption = Ending(signal_name, *job_state.split()[:3]).interruption
    if status["state"] == "finished":
        return Exit.DONE
    asked = stop_was_asked(run, os.environ["SLURM_JOB_ID"])
    # After Slurm's own signals, ranks that died or lost their peers are no fault of the job's.
    signalled = interruption == "preemption" or signal_name == "TERM"
    if status["state"] != "stopped" and not signalled:
        log = slurm_log(run)
        failure = failure or Failure(kind="error", message=unexplained(run, log, bool(status.get("pid"))))
        if (
            failure.kind == "memory"
            and not asked
            and _plan_again(run, _this_allocation(), out_of_memory=True)
        ):
            return Next.REQUEUE if interruption else Next.AGAIN
        return _fail(run, failure.message, Exit.REFUSED if failure.kind == "refused" else Exit.FAILED)
    if asked or interruption in (None, "ended by Slurm"):
        run.update_status(state="stopped", stage=None, error=None)
        return Exit.STOPPED
    if interruption == "time limit" and (verdict := _after_time_limit(run)):
        return _fail(run, verdict)
    _say(f"Requeueing because of the {interruption}.")
    run.record("requeue", reason=interruption, step=requeueing.progress(run)[0])
    run.update_status(state="queued", stage=None, error=None)
    return Next.REQUEUE


def main(step: str, folder: str, *arguments: str) -> int:
    run = RunFolder(Path(folder))
    try:
        if step == "begin":
            return begin(run)
        return ranks(run, *arguments) if step == "ranks" else end(run, *arguments)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return Exit.REFUSED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
