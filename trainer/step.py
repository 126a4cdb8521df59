"""One optimizer step, done again if it overflows fp16 or runs out of memory."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from shardrun.trainer.data.feed import MicroBatch, Work, blank
from shardrun.trainer.memory_watch import is_out_of_memory, release_memory
from shardrun.trainer.model.seeding import seed_for
from shardrun.trainer.optimizers import learning_rate_at

if TYPE_CHECKING:
    from shardrun.trainer.session import Session

_ROWS_NAMED = 5
_QUICK_FLOPS = 1e11


@dataclass(frozen=True)
class Outcome:
    record: dict[str, Any]
    """The step's line in metrics.jsonl."""
    stop: bool
    save: bool
    """Whether any rank has been asked to stop, or finds that it is time to save."""
    bad_rows: list[str]
    """Where a step was skipped, the rows to blame."""


def _backpropagate(session: Session, micro_batches: list[MicroBatch], weight: float) -> list[torch.Tensor]:
    losses = []
    for number, (batch, indices) in enumerate(micro_batches, start=1):
        last = number == len(micro_batches)
        each = session.backend.accumulate(session.task.loss, batch.inputs, weight if indices else 0.0, last)
        losses.append(each[: len(indices)])
    return losses


def _recover(session: Session, error: Exception, micro_batches: list[MicroBatch]) -> bool:
    """Makes this rank use less memory, if the error calls for that and there is a way."""
    if not is_out_of_memory(error) or session.backend.in_collective:
        return False
    session.backend.discard_gradients()
    largest = max(micro_batches, key=lambda micro_batch: micro_batch.batch.computed_tokens)
    return session.use_less_memory(largest.batch.computed_tokens, divisible=len(largest.indices) > 1)


def _gradients(session: Session, step: int) -> tuple[Work, torch.Tensor, float]:
    """Also this rank's loss for each of its examples, and the seconds that it waited for them."""
    while True:
        asked = time.perf_counter()
        work = session.feed.work(step, session.plan.micro_batch_tokens)
        waited = time.perf_counter() - asked
        torch.manual_seed(seed_for(session.job.train.seed, step, session.ranks.rank))
        try:
            losses = _backpropagate(session, work.micro_batches, 1 / work.labels)
            return work, torch.cat(losses).cpu().double(), waited
        except Exception as error:
            if not _recover(session, error, work.micro_batches):
                raise
        release_memory()  # Only now is the traceback gone, and the activations that it held.


def _blame(session: Session, work: Work, losses: torch.Tensor) -> list[str]:
    mine = [index for micro_batch in work.micro_batches for index in micro_batch.indices]
    bad = [index for index, loss in zip(mine, losses.tolist(), strict=True) if not math.isfinite(loss)]
    suspects = sorted(index for found in session.ranks.gather(bad) for index in found) or work.indices
    return [session.data.train.origin(index) for index in suspects[:_ROWS_NAMED]]


def run_step(session: Session, step: int) -> Outcome:
    backend, ranks, plan = session.backend, session.ranks, session.plan
    started, waited_before = time.perf_counter(), backend.waited_seconds
    rate = learning_rate_at(session.job, step, session.order.total_steps)
    while True:
        work, losses, data_seconds = _gradients(session, step)
        computed = sum(micro_batch.batch.computed_tokens for micro_batch in work.micro_batches)
        arrived = time.perf_counter()
        table = ranks.gather_numbers(
            float(losses.sum()), computed, session.asked_to_stop(), session.save_time_has_come(),
            session.memory.peak_bytes(), data_seconds, backend.waited_seconds - waited_before,
        )  # fmt: skip
        exchange_seconds = time.perf_counter() - arrived
        loss, computed, stop, save, _, data_seconds, wait_seconds = table.sum(dim=0).tolist()
        scale = backend.loss_scale
        norm = backend.update(rate)
        if math.isfinite(norm) or not math.isfinite(loss) or scale <= 1:
            break
        backend.set_loss_scale(scale / 2)  # fp16 overflowed in backward, which a smaller scale cures.
    skipped = not math.isfinite(norm)
    if skipped:
        backend.set_loss_scale(scale)
    session.memory.after_step()
    seconds = time.perf_counter() - started
    record = {
        "step": step,
        "loss": loss / work.labels,
        "learning_rate": rate,
        "grad_norm": norm,
        "tokens": work.tokens,
        "labels": work.labels,
        "seconds": seconds,
        "peak_memory": max(int(table[:, 4].max()), session.memory.peak_bytes()),
        "computed_tokens": int(computed),
        "data_wait_seconds": data_seconds / ranks.world_size,
        "rank_wait_seconds": wait_seconds / ranks.world_size + exchange_seconds,
    }
    if plan.peak_flops:
        record["flops_utilization"] = (
            computed * plan.flops_per_token / (seconds * plan.peak_flops * ranks.world_size)
        )
    if plan.precision == "fp16":
        record["loss_scale"] = scale
    if skipped:
        record["skipped"] = True
    return Outcome(record, bool(stop), bool(save), _blame(session, work, losses) if skipped else [])


def weightless_step(session: Session) -> None:
    """Changes no weight. It makes the optimizer create its state, and written weights take effect."""
    _backpropagate(session, [blank(session.task)], 0.0)
    session.backend.update(0.0)


def _worth_trying(session: Session, heaviest: MicroBatch) -> bool:
    """On a CPU a trial can take a minute, to prove what is not in doubt."""
    plan, memory = session.plan, session.plan.memory
    roomy = 2 * memory.peak < memory.capacity and 2 * memory.host < memory.host_capacity
    slow = (
        session.ranks.device.type == "cpu"
        and heaviest.batch.computed_tokens * plan.flops_per_token > _QUICK_FLOPS
    )
    return not (roomy and slow)


def trial(session: Session) -> None:
    """The largest micro-batch, beside the optimizer's state, so that a job which cannot fit fails now."""
    weightless_step(session)
    while True:
        heaviest = session.feed.heaviest(session.step + 1, session.plan.micro_batch_tokens)
        if not _worth_trying(session, heaviest):
            return
        try:
            _backpropagate(session, [heaviest], 0.0)
            break
        except Exception as error:
            if not _recover(session, error, [heaviest]):
                raise
        release_memory()
    session.backend.update(0.0)
    session.memory.check()
