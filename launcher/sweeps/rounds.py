"""Successive halving (Jamieson and Talwalkar 2016): after each round, the best third of the runs continues.

Every run follows its full schedule, and is only paused for scoring at *marks*: 1/9 and 1/3 of its steps. The next round
is a pure function of those scores, so a sweep that is killed makes the same choices when it resumes.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction

from shardrun.launcher.sweeps.folder import SweepFolder, SweepRecord
from shardrun.trainer.run.files import read_json
from shardrun.trainer.run.folder import RunFolder

END = Fraction(1)
_MARKS = (Fraction(1, 9), Fraction(1, 3))
_ONE_IN = 3


def step_at(share: Fraction, total_steps: int) -> int:
    return math.ceil(share * total_steps)


@dataclass(frozen=True)
class Standing:
    """How one run has scored so far. A score is None if it was not finite, or its hook failed."""

    index: int
    total_steps: int
    marks: dict[int, float | None]
    """The score at each mark, by step."""
    is_finished: bool
    final: float | None

    def _mark(self, share: Fraction) -> int | None:
        wanted = step_at(share, self.total_steps)
        return min((step for step in self.marks if step >= wanted and share < END), default=None)

    def has_reached(self, share: Fraction) -> bool:
        return self.is_finished or self._mark(share) is not None

    def score_at(self, share: Fraction) -> float | None:
        """Return the score at a mark that the run has reached, or the final score if it did not stop there."""
        return self.final if (step := self._mark(share)) is None else self.marks[step]

    @property
    def score(self) -> float | None:
        """The run's latest score."""
        return self.final if self.is_finished or not self.marks else self.marks[max(self.marks)]


@dataclass(frozen=True)
class Round:
    """The runs that are to reach a share of their steps. The sweep is over when none is `pending`."""

    share: Fraction
    entrants: list[int]
    pending: list[int]

    def __str__(self) -> str:
        count = len(self.entrants)
        goal = "the end" if self.share == END else f"{self.share} of their steps"
        return f"Training {count} run{'s' if count != 1 else ''} to {goal}"


def read_standing(run: RunFolder, index: int, metric: str) -> Standing:
    def score(values: dict[str, float | None]) -> float | None:
        return values.get(metric, values.get(metric.removeprefix("eval_")))

    status = run.read_status()
    finished = status.get("state") == "finished"
    final = score(read_json(run.path / "eval_results.json")) if finished else None
    marks = {event["step"]: score(event) for event in run.events("mark")}
    return Standing(index, status.get("total_steps") or 0, marks, finished, final)


def read_standings(sweep: SweepFolder, record: SweepRecord) -> list[Standing]:
    return [read_standing(sweep.run(index), index, record.metric) for index in range(len(record.overrides))]


def ranked(standings: Sequence[Standing], share: Fraction, greater_is_better: bool) -> list[Standing]:
    """Return the runs that have a score at this mark, the best first. Ties go to the earlier run in the grid."""
    scores = [(score, each) for each in standings if (score := each.score_at(share)) is not None]
    scores.sort(key=lambda pair: (-pair[0] if greater_is_better else pair[0], pair[1].index))
    return [each for _, each in scores]


def choose_round(
    standings: Sequence[Standing], failed: Collection[int], greater_is_better: bool, stops_early: bool
) -> Round:
    """Return the first round with pending runs, or else the last. The next best run takes a failed run's place."""
    entrants, places = [each for each in standings if each.index not in failed], len(standings)
    for share in _MARKS:
        if not stops_early or len(entrants) <= 1:
            break
        if not all(each.has_reached(share) for each in entrants):
            return _round(share, entrants)
        places = math.ceil(places / _ONE_IN)
        entrants = ranked(entrants, share, greater_is_better)[:places]
    return _round(END, entrants)


def _round(share: Fraction, entrants: Sequence[Standing]) -> Round:
    pending = [each.index for each in entrants if not each.has_reached(share)]
    return Round(share, [each.index for each in entrants], pending)


def next_round(sweep: SweepFolder) -> Round:
    record = sweep.read()
    return choose_round(
        read_standings(sweep, record), record.failures, record.greater_is_better, record.stops_early
    )


def why_short(status: dict[str, object]) -> str:
    """Return the reason why a run ended before it reached its mark."""
    return str(status.get("error") or f"It was stopped at step {status['step']}.")
