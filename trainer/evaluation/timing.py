"""When a run evaluates, which evaluation is its best, and when it gives up on a better one."""

import math
from collections.abc import Mapping, Sequence

from shardrun.trainer.checkpoint.folder import Best
from shardrun.trainer.config.job import Eval, Job
from shardrun.trainer.evaluation import tool_calls
from shardrun.trainer.evaluation.text_overlap import ROUGE_NAMES
from shardrun.trainer.util.errors import UserError

_FEWEST_EVALUATIONS = 4


def _known_scores(job: Job, task_scores: Sequence[str]) -> list[str]:
    names = ["loss", *task_scores]
    for hook in job.eval.hooks:
        several = {"pass@k": [f"pass@{k}" for k in hook.k], "rouge": ROUGE_NAMES}
        several[tool_calls.HOOK] = tool_calls.SCORE_NAMES
        names += several.get(hook.name, [hook.name])
    return names


def is_best_from_own_hook(job: Job, task_scores: Sequence[str]) -> bool:
    """Whether `eval.best` names a score that only a hook of the user's could give."""
    name = (job.eval.best or "loss").removeprefix("eval_").partition("/")[0]
    return name not in _known_scores(job, task_scores)


def check_best(job: Job, task_scores: Sequence[str]) -> None:
    """Raises `UserError` before training if `eval.best` names no score of this job.

    A custom hook's score names are unknown until it runs, so with one any name is accepted.
    """
    names = _known_scores(job, task_scores)
    if is_best_from_own_hook(job, task_scores) and not any(":" in name for name in names):
        raise UserError(f"eval.best: there is no score {job.eval.best!r}. This job has: {', '.join(names)}.")


def is_due(settings: Eval, step: int, total_steps: int, steps_per_epoch: int) -> bool:
    """Whether `eval.every` calls for an evaluation after this step. The last step always has one."""
    if step == total_steps:
        return True
    if isinstance(settings.every, int):
        return step > 0 and step % settings.every == 0
    if settings.every == "epoch":
        return step > 0 and step % steps_per_epoch == 0
    # If too few epochs end for `_FEWEST_EVALUATIONS`, each (or the one partial epoch) is cut into equal parts.
    span = min(steps_per_epoch, total_steps)
    parts = math.ceil(_FEWEST_EVALUATIONS / (total_steps / span))
    return step == 0 or step * parts // span > (step - 1) * parts // span


def score_name(metric: str, scores: Mapping[str, float]) -> str:
    """The name that `scores` has for a value of `eval.best`, which may begin with Transformers' `eval_`."""
    return metric if metric in scores else metric.removeprefix("eval_")


def is_greater_better(settings: Eval) -> bool:
    """Whether a higher `eval.best` is better. Without that key, the metric is the loss."""
    if settings.best and settings.greater_is_better is not None:
        return settings.greater_is_better
    name = (settings.best or "loss").removeprefix("eval_")
    lower = ("loss", "perplexity", "divergence", "cross_entropy", *tool_calls.LOWER_IS_BETTER)
    return not name.startswith(lower) and name != "mse"


def improved(settings: Eval, best: Best | None, step: int, scores: dict[str, float]) -> Best | None:
    """Returns the new best if this evaluation beats `best`, or else None. Step 0, the untrained model, never does."""
    if settings.tracked is None:
        return None
    name = score_name(settings.tracked, scores)
    if name not in scores and settings.hooks:
        return None  # Its hook has failed and said so, which must not end the run.
    if name not in scores:
        raise UserError(f"eval.best: there is no score {settings.best!r}. This job has: {', '.join(scores)}.")
    score = scores[name]
    better = best is None or (score > best.score if is_greater_better(settings) else score < best.score)
    return Best(step=step, score=score) if better and step and math.isfinite(score) else None


def best_of(settings: Eval, evaluated: Mapping[int, dict[str, float]]) -> Best | None:
    """The best of these evaluations, which are by step. One without a finite value of the metric is passed over."""
    best = None
    for step, scores in sorted(evaluated.items()):
        if scores.get(score_name(settings.tracked or "", scores)) is not None:
            best = improved(settings, best, step, scores) or best
    return best


def is_out_of_patience(settings: Eval, evaluated: Mapping[int, dict[str, float]]) -> bool:
    """Whether `eval.patience` evaluations have followed the best one. Those from before the key was set count too."""
    if settings.patience is None or (best := best_of(settings, evaluated)) is None:
        return False
    return sum(step > best.step for step in evaluated) >= settings.patience
