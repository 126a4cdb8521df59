"""The steps that `job.sbatch` runs at every start of a job: `begin` once, `ranks` on each node, `end` once.

Stored batch scripts name this module, so its name and its arguments must not change.
"""

import os
import shlex
import signal
import sys
import threading
from pathlib import Path

from shardrun.launcher.cluster import requeueing
from shardrun.launcher.cluster.kernel_caches import kernel_caches
from shardrun.launcher.cluster.overtime import kill_in_overtime
from shardrun.launcher.cluster.requeueing import PlannedFor, SlurmJobEnd
from shardrun.launcher.cluster.warning import TIMES_VARIABLE, keep_time
from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.runs.claiming import Claim
from shardrun.launcher.runs.generated_files import launch_command, write_run_files
from shardrun.launcher.runs.submitted import slurm_log, stop_was_asked
from shardrun.launcher.runs.supervising import describe_silent_failure, ranks_environment, start_shielded
from shardrun.slurm.script import ScriptAction
from shardrun.trainer.distributed.cuda_support import availability_problem
from shardrun.trainer.run.disk import writing_to
from shardrun.trainer.run.failure import Failure, clear_failure, read_failure
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import Exit, UserError
from shardrun.trainer.util.library_defaults import set_up_command


def _say(text: str) -> None:
    print(f"[job {os.environ['SLURM_JOB_ID']}] {text}", flush=True)


def _fail(run: RunFolder, message: str, status: Exit = Exit.FAILED) -> Exit:
    _say(f"error: {message}")
    run.update_status(state="failed", stage=None, error=message)
    return status


def _this_allocation() -> Hardware:
    from shardrun.launcher.hardware.detection import detect_hardware
    from shardrun.launcher.hardware.profile import on_nodes

    return on_nodes(detect_hardware(), int(os.environ["SLURM_JOB_NUM_NODES"]))


def _plan_again(run: RunFolder, hardware: Hardware, failure: Failure | None = None) -> bool:
    """Plan for this hardware and rewrite the run's files. Returns False if no plan avoids `failure`."""
    from shardrun.launcher.planning.planner import print_plan, require_fit
    from shardrun.launcher.runs.preflight import preflight
    from shardrun.launcher.runs.training import next_plan, plan_with_fallback
    from shardrun.trainer.checkpoint.folder import latest_checkpoint

    job, earlier = run.read_job(), run.read_plan()
    if job.execution.nodes not in ("auto", hardware.nodes):
        _say(f"The allocation has {hardware.nodes} node(s), so execution.nodes becomes auto.")
        job = job.updated({"execution.nodes": "auto"})
    checked = preflight(job, latest_checkpoint(run), ask_hub=False)
    plan = (
        next_plan(checked, hardware, earlier, failure)
        if failure and earlier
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
    hardware, node = _this_allocation(), os.environ.get("SLURMD_NODENAME", "the node")
    _say(f"Starting on {hardware.name}.")
    if record.planned_for and record.planned_for.kind.startswith("cuda") and hardware.kind == "cpu":
        cause = availability_problem() or "Run `shardrun doctor` there, and check slurm.setup."
        return _fail(run, f"The job was given GPUs, but torch finds none on {node}. {cause}", Exit.REFUSED)
    if hardware.kind == "cuda" and hardware.gpu_problem:
        return _fail(run, f"The GPUs of {node} cannot be used. {hardware.gpu_problem}", Exit.REFUSED)
    if not (record.planned_for and record.planned_for.is_like(PlannedFor.of(hardware)) and run.read_plan()):
        try:
            _plan_again(run, hardware)
        except UserError as error:
            return _fail(run, str(error), Exit.REFUSED)
        requeueing.write_record(run, record.model_copy(update={"planned_for": PlannedFor.of(hardware)}))
    return Exit.DONE


def ranks(run: RunFolder, address: str, port: str, *arguments: str) -> int:
    """Run this node's `accelerate launch` and wait for it. `address` and `port` are where the ranks rendezvous."""
    node, plan = int(os.environ["SLURM_NODEID"]), run.read_plan()
    if plan is None:
        raise UserError(
            f"Node {node} cannot read {run.plan_file}. Put `output` on a disk that all nodes share."
        )
    if node >= plan.nodes:
        return Exit.DONE
    terminated = threading.Event()

    def note(*_: object) -> None:
        terminated.set()
        run.stop_file.touch()

    signal.signal(signal.SIGTERM, note)
    command = [*launch_command(run, plan, node, address, port), *arguments]
    print(f"$ {shlex.join(command)}", flush=True)
    process, ended = start_shielded(command, env=kernel_caches() | ranks_environment(plan)), threading.Event()
    threading.Thread(target=kill_in_overtime, args=(process, terminated), daemon=True).start()
    if node == 0 and (times := os.environ.get(TIMES_VARIABLE)):
        threading.Thread(target=keep_time, args=(run, plan, times, ended, _say)).start()
    try:
        status = process.wait()
    finally:
        ended.set()
    # After a TERM, a failure here would have srun kill the other nodes' ranks, which may still be saving.
    return Exit.DONE if terminated.is_set() or status == 0 else Exit.FAILED


def _after_time_limit(run: RunFolder) -> str | None:
    """Count a time limit that was reached without progress. Returns an error message once there are too many."""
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
    """Record how this start ended, and return an `Exit` status or the `ScriptAction` that the script should take.

    `signal_name` is the signal that the script received. `job_state` is `squeue`'s state, preemption time and reason.
    """
    status, failure = {"state": "running"} | run.read_status(), read_failure(run)
    if signal_name == "none" and requeueing.read_record(run).warned:
        signal_name = "USR1"
    interruption = SlurmJobEnd(signal_name, *job_state.split()[:3]).interruption
    if status["state"] == "finished":
        return Exit.DONE
    asked = stop_was_asked(run, os.environ["SLURM_JOB_ID"])
    # After Slurm's own signals, it is not the job's fault that ranks died or lost their peers.
    signalled = interruption == "preemption" or signal_name == "TERM"
    if status["state"] != "stopped" and not signalled:
        log = slurm_log(run)
        failure = failure or Failure(
            kind="error", message=describe_silent_failure(run, log, bool(status.get("pid")))
        )
        if failure.can_replan and not asked and _plan_again(run, _this_allocation(), failure):
            return ScriptAction.REQUEUE if interruption else ScriptAction.AGAIN
        return _fail(run, failure.message, Exit.REFUSED if failure.kind == "refused" else Exit.FAILED)
    if asked or interruption in (None, "ended by Slurm"):
        run.update_status(state="stopped", stage=None, error=None)
        return Exit.STOPPED
    if interruption == "time limit" and (verdict := _after_time_limit(run)):
        return _fail(run, verdict)
    _say(f"Requeueing because of the {interruption}.")
    run.record("requeue", reason=interruption, step=requeueing.progress(run)[0])
    run.update_status(state="queued", stage=None, error=None)
    return ScriptAction.REQUEUE


def main(step: str, folder: str, *arguments: str) -> int:
    run = RunFolder(Path(folder))
    try:
        with writing_to(run.path, "Free some space or repair the disk, then submit the job again to resume."):
            if step == "begin":
                return begin(run)
            return ranks(run, *arguments) if step == "ranks" else end(run, *arguments)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return Exit.REFUSED


if __name__ == "__main__":
    set_up_command()
    sys.exit(main(*sys.argv[1:]))
