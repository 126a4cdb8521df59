"""When a run evaluates, and which evaluation is its best."""

import math
from collections.abc import Sequence

from shardrun.trainer.checkpoint.folder import Best
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Eval, Job
from shardrun.trainer.evaluation.text_overlap import ROUGE_NAMES

_FEWEST_EVALUATIONS = 4


def check_best(job: Job, task_scores: Sequence[str], has_rows: bool) -> None:
    """Before training, as far as the names of the scores can be known then."""
    if job.eval.best and not has_rows:
        raise UserError(
            "eval.best needs rows to score, and none were held out. Set data.eval or data.eval_size."
        )
    names = ["loss", *task_scores]
    for hook in job.eval.hooks:
        several = {"pass@k": [f"pass@{k}" for k in hook.k], "rouge": ROUGE_NAMES}
        names += several.get(hook.name, [hook.name])
    best = (job.eval.best or "loss").removeprefix("eval_").partition("/")[0]
    if best not in names and not any(":" in name for name in names):
        raise UserError(f"eval.best: there is no score {job.eval.best!r}. This job has: {', '.join(names)}.")


def is_due(settings: Eval, step: int, total_steps: int, steps_per_epoch: int) -> bool:
    if step == total_steps:
        return True
    if isinstance(settings.every, int):
        return step > 0 and step % settings.every == 0
    if settings.every == "epoch":
        return step > 0 and step % steps_per_epoch == 0
    # Short of enough epochs' ends, each epoch (or the one partial epoch) is cut into equal parts.
    span = min(steps_per_epoch, total_steps)
    parts = math.ceil(_FEWEST_EVALUATIONS / (total_steps / span))
    return step == 0 or step * parts // span > (step - 1) * parts // span


def improved(settings: Eval, best: Best | None, step: int, scores: dict[str, float]) -> Best | None:
    """The new best, if this evaluation is one. The untrained model never is."""
    if settings.best is None:
        return None
    name = settings.best if settings.best in scores else settings.best.removeprefix("eval_")
    if name not in scores and settings.hooks:
        return None  # Its hook has failed and said so, which must not end the run.
    if name not in scores:
        raise UserError(f"eval.best: there is no score {settings.best!r}. This job has: {', '.join(scores)}.")
    greater = settings.greater_is_better
    if greater is None:
        greater = not name.startswith(("loss", "perplexity"))
    score = scores[name]
    better = best is None or (score > best.score if greater else score < best.score)
    return Best(step=step, score=score) if better and step and math.isfinite(score) else None
