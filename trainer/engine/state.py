"""What the parts of the engine share: how far the run has come, and the objects that train it."""

from dataclasses import dataclass, field

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.batching.loader import StepLoader
from shardrun.trainer.batching.sampler import Sampler
from shardrun.trainer.checkpoint.checkpointer import Checkpointer
from shardrun.trainer.checkpoint.folder import Best
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.examples import PreparedData
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.distributed.watchdog import Watchdog
from shardrun.trainer.engine.live_plan import LivePlan
from shardrun.trainer.evaluation.predictor import Predictor
from shardrun.trainer.objectives.base import Objective
from shardrun.trainer.planning.memory.watch import MemoryWatch
from shardrun.trainer.reporting.recorder import Recorder
from shardrun.trainer.run.stopping import StopRequest


@dataclass
class TrainState:
    """How far the run has come. It is the same on every rank."""

    step: int = 0
    """The last step that is done."""
    best: Best | None = None
    evaluated: dict[int, dict[str, float]] = field(default_factory=dict)
    """The scores of the held-out rows, by step."""


@dataclass(frozen=True)
class RankContext:
    """This rank's process group, recorder, stop request and watchdog, which exist before anything is loaded."""

    ranks: Ranks
    recorder: Recorder
    stop: StopRequest
    watchdog: Watchdog

    def asked_to_stop(self) -> bool:
        """Whether this rank was asked to stop. Only rank 0 reads the stop file, so all-reduce the answer."""
        return self.stop.is_made(look_at_file=self.ranks.is_main)


@dataclass(frozen=True)
class Training:
    """The parts that `setup.set_up` has built for the loop. It has no logic of its own."""

    job: Job
    context: RankContext
    data: PreparedData
    sampler: Sampler
    loader: StepLoader
    backend: Backend
    objective: Objective
    predictor: Predictor
    checkpointer: Checkpointer
    memory: MemoryWatch
    live: LivePlan
