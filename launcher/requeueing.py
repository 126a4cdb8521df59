"""When a Slurm job goes back into the queue, and what it remembers between its starts for that."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from shardrun.launcher.hardware.profile import Hardware
from shardrun.trainer.config.run_folder import RunFolder, read_json, write_json

# Running into the time limit is the job's own doing. Preemption and failing nodes are not.
IDLE_TIME_LIMITS = 3
IDLE_STARTS = 10

Interruption = Literal["time limit", "preemption", "ended by Slurm"]


class PlannedFor(BaseModel):
    nodes: int
    kind: str
    devices: int
    memory: int
    host_memory: int

    @classmethod
    def of(cls, hardware: Hardware) -> "PlannedFor":
        return cls(
            nodes=hardware.nodes,
            kind=hardware.kind + "-bf16" * hardware.devices[0].bf16,
            devices=len(hardware.devices),
            memory=min(device.memory - device.used_by_others for device in hardware.devices),
            host_memory=hardware.host.memory,
        )

    def is_like(self, other: "PlannedFor") -> bool:
        sizes = ((self.memory, other.memory), (self.host_memory, other.host_memory))
        same = (self.nodes, self.kind, self.devices) == (other.nodes, other.kind, other.devices)
        return same and all(abs(mine - theirs) <= 0.02 * mine for mine, theirs in sizes)


class Record(BaseModel):
    planned_for: PlannedFor | None = None
    job_id: str | None = None
    progress: list[int] = []
    """At the latest start."""
    idle_starts: int = 0
    idle_time_limits: int = 0


def read_record(run: RunFolder) -> Record:
    try:
        return Record.model_validate(read_json(run.path / ".slurm.json"))
    except ValidationError:
        return Record()


def write_record(run: RunFolder, record: Record) -> None:
    write_json(run.path / ".slurm.json", record.model_dump())


def progress(run: RunFolder) -> list[int]:
    """What a later start would not have to do again: the saved step, and its evaluation."""
    from shardrun.trainer.checkpoint.folder import saved_steps

    step = max(saved_steps(run), default=0)
    return [step, sum(event["step"] == step for event in run.events("eval"))]


def started(record: Record, job_id: str, now: list[int]) -> Record:
    """The record after a start of this job. Progress, or a new submission, forgives what went before."""
    if record.job_id == job_id and record.progress == now:
        return record.model_copy(update={"idle_starts": record.idle_starts + 1})
    return Record(planned_for=record.planned_for, job_id=job_id, progress=now)


class Ending(NamedTuple):
    """What the batch script saw when the ranks had gone."""

    signal: str
    state: str = ""
    preempt_time: str = ""
    reason: str = ""

    @property
    def interruption(self) -> Interruption | None:
        """`ended by Slurm` is a cancellation, or a requeue of Slurm's own: either way nothing is left to do."""
        if self.state != "RUNNING" and self.reason == "TimeLimit":
            return "time limit"
        if self.state != "RUNNING" and (self.state or self.signal == "TERM"):
            return "ended by Slurm"
        if self.preempt_time[:1].isdigit():
            return "preemption"
        return "time limit" if self.signal == "USR1" else None
