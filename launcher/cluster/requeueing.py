"""Decides whether a Slurm job is requeued, from a record that the job keeps between its starts."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from shardrun.launcher.hardware.profile import Hardware
from shardrun.trainer.run.files import read_json, write_json
from shardrun.trainer.run.folder import RunFolder

# A job ends after this many time limits, or this many starts, without progress. More starts are allowed
# because preemption and failing nodes are not the job's fault.
IDLE_TIME_LIMITS = 3
IDLE_STARTS = 10

Interruption = Literal["time limit", "preemption", "ended by Slurm"]


class PlannedFor(BaseModel):
    """The hardware that the stored plan assumes. A start on different hardware plans again."""

    nodes: int
    kind: str
    devices: int
    memory: int
    host_memory: int

    @classmethod
    def of(cls, hardware: Hardware) -> "PlannedFor":
        return cls(
            nodes=hardware.nodes,
            kind=f"{hardware.kind}-bf16" if hardware.devices[0].bf16 else hardware.kind,
            devices=len(hardware.devices),
            memory=min(device.memory - device.used_by_others for device in hardware.devices),
            host_memory=hardware.host.memory,
        )

    def is_like(self, other: "PlannedFor") -> bool:
        """Return whether both have the same nodes and devices, and memory sizes within 2%."""
        sizes = ((self.memory, other.memory), (self.host_memory, other.host_memory))
        same = (self.nodes, self.kind, self.devices) == (other.nodes, other.kind, other.devices)
        return same and all(abs(mine - theirs) <= 0.02 * mine for mine, theirs in sizes)


class RequeueRecord(BaseModel):
    """What a run keeps in `.slurm.json` between the starts of its Slurm job."""

    planned_for: PlannedFor | None = None
    job_id: str | None = None
    progress: list[int] = []
    """The result of `progress` at the latest start."""
    idle_starts: int = 0
    """How many starts in a row have found no new progress."""
    idle_time_limits: int = 0
    """How many times the job has reached its time limit since it last made progress."""
    timed_allocation: str | None = None
    """The start and end of the allocation whose stop `warning.keep_time` times. `job.sbatch` reads this."""
    warned: bool = False
    """Whether `warning.keep_time` has asked the ranks to stop since the latest start."""


def read_record(run: RunFolder) -> RequeueRecord:
    try:
        return RequeueRecord.model_validate(read_json(run.path / ".slurm.json"))
    except ValidationError:
        return RequeueRecord()


def write_record(run: RunFolder, record: RequeueRecord) -> None:
    write_json(run.path / ".slurm.json", record.model_dump())


def progress(run: RunFolder) -> list[int]:
    """Return the work that a later start need not repeat: [last saved step, evaluations recorded at that step].

    A run with a reference model has a third entry, the number of cached reference log-probabilities.
    """
    from shardrun.trainer.checkpoint.folder import saved_steps

    step = max(saved_steps(run), default=0)
    cached = run.read_status().get("reference_cached")
    return [step, sum(event["step"] == step for event in run.events("eval")), *([cached] if cached else [])]


def started(record: RequeueRecord, job_id: str, now: list[int]) -> RequeueRecord:
    """Return the record after one more start. The idle counts reset if the progress or the job id has changed."""
    if record.job_id == job_id and record.progress == now:
        return record.model_copy(update={"idle_starts": record.idle_starts + 1, "warned": False})
    kept = {"planned_for": record.planned_for, "timed_allocation": record.timed_allocation}
    return RequeueRecord.model_validate({**kept, "job_id": job_id, "progress": now})


class SlurmJobEnd(NamedTuple):
    """The signal that the batch script received, and what `squeue` said of the job once the ranks had exited."""

    signal: str
    state: str = ""
    preempt_time: str = ""
    reason: str = ""

    @property
    def interruption(self) -> Interruption | None:
        """What interrupted the job, if anything. "ended by Slurm" means that Slurm itself cancelled or requeued it."""
        if self.state != "RUNNING" and self.reason == "TimeLimit":
            return "time limit"
        if self.state != "RUNNING" and (self.state or self.signal == "TERM"):
            return "ended by Slurm"
        if self.preempt_time[:1].isdigit():
            return "preemption"
        return "time limit" if self.signal == "USR1" else None
