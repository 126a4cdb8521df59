"""`eval.hooks`: scores of generated text. They share one set of generations, and each fails alone."""

import difflib
import inspect
import logging
import re
import runpy
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Hook, Job
from shardrun.trainer.evaluation.code_scores import ExecutionAccuracy, PassAtK, sampling_of
from shardrun.trainer.evaluation.tallies import Scored, Tally
from shardrun.trainer.evaluation.text_overlap import Bleu, Rouge

log = logging.getLogger(__name__)


class ExactMatch:
    def __init__(self, hook: Hook) -> None:
        self._pattern = re.compile(hook.pattern) if hook.pattern else None
        self._right = self._rows = 0

    def _answer(self, text: str) -> str | None:
        """The pattern's last match, or its first group."""
        if self._pattern is None:
            return text.strip()
        matches = list(self._pattern.finditer(text))
        return (matches[-1][min(1, self._pattern.groups)] or "").strip() if matches else None

    def add(self, scored: Scored) -> None:
        # A reference may be the bare answer, which the pattern does not match.
        wanted = [self._answer(text) or text.strip() for text in scored["references"]]
        self._right, self._rows = self._right + (self._answer(scored["prediction"]) in wanted), self._rows + 1

    def scores(self) -> dict[str, float]:
        return {"exact_match": self._right / self._rows}


def _users_function(name: str) -> Callable[..., Any]:
    module, _, function = name.rpartition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return (runpy.run_path(module) if module.endswith(".py") else vars(import_module(module)))[function]


class UsersHook:
    """Called once with all the rows, so it alone holds them in memory."""

    def __init__(self, hook: Hook) -> None:
        self._function, self._name = _users_function(hook.name), hook.name.rpartition(":")[2]
        self._options = hook.model_dump(exclude_defaults=True, exclude={"name"})
        self._columns: tuple[list[str], list[str], list[Any]] = ([], [], [])

    def add(self, scored: Scored) -> None:
        values = scored["prediction"], scored["references"][0], scored["row"]
        for column, value in zip(self._columns, values, strict=True):
            column.append(value)

    def scores(self) -> dict[str, float]:
        takes_rows = "rows" in inspect.signature(self._function).parameters
        result = self._function(
            *self._columns[:2], **({"rows": self._columns[2]} if takes_rows else {}), **self._options
        )
        named = result if isinstance(result, Mapping) else {self._name: result}
        if taken := set(named) & {"event", "step", "time", "loss", "examples"}:
            raise ValueError(f"it returns a score named {min(taken)!r}, which is taken")
        return {str(name): float(value) for name, value in named.items()}


_BUILT_IN: dict[str, Callable[[Hook], Tally]] = {
    "exact_match": ExactMatch,
    "bleu": lambda _: Bleu(),
    "rouge": lambda _: Rouge(),
    "pass@k": PassAtK,
    "execution_accuracy": ExecutionAccuracy,
}
_RUN_CODE = ("pass@k", "execution_accuracy")


def sampling(job: Job) -> tuple[int, float]:
    """The samples to draw for each row besides the greedy generation, and their temperature."""
    asked = [sampling_of(hook) for hook in job.eval.hooks if hook.name == "pass@k"]
    return asked[0] if asked and asked[0][1] > 0 else (0, 0.0)


def check_hooks(job: Job) -> None:
    names = [hook.name for hook in job.eval.hooks]
    if names and job.task not in ("causal-lm", "seq2seq"):
        raise UserError(f"eval.hooks score generated text, and {job.task} generates none. Remove them.")
    for hook in job.eval.hooks:
        if names.count(hook.name) > 1 and hook.name in _BUILT_IN:
            raise UserError(f"eval.hooks has {hook.name} twice. Keep one.")
        if ":" not in hook.name and hook.name not in _BUILT_IN:
            nearest = difflib.get_close_matches(hook.name, _BUILT_IN, n=1)
            advice = (
                f"Did you mean {nearest[0]}?"
                if nearest
                else f"Use {', '.join(_BUILT_IN)} or module:function."
            )
            raise UserError(f"eval.hooks: there is no hook {hook.name!r}. {advice}")
        if hook.name in _BUILT_IN and hook.model_extra:
            raise UserError(f"eval.hooks: {hook.name} has no option {min(hook.model_extra)!r}. Remove it.")
        if hook.name in _RUN_CODE and not job.eval.allow_code_execution:
            raise UserError(
                f"eval.hooks: {hook.name} runs the code that the model writes. "
                "To allow that, set eval.allow_code_execution=true."
            )
        if hook.name == "pass@k" and not any(k <= (hook.samples or k) for k in hook.k):
            raise UserError(
                f"eval.hooks: pass@k has no k within its {hook.samples} samples. Change `k` or `samples`."
            )
        try:
            re.compile(hook.pattern or "")
            if hook.name not in _BUILT_IN:
                _users_function(hook.name)
        except Exception as error:
            raise UserError(
                f"eval.hooks: {hook.name} cannot be set up ({type(error).__name__}: {error}). Fix it or remove it."
            ) from None


class Hooks:
    def __init__(self, job: Job, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._tallies: dict[int, Tally] = {}
        self._hooks = job.eval.hooks
        for index, hook in enumerate(self._hooks):
            if tally := self._guarded(index, _BUILT_IN.get(hook.name, UsersHook), hook):
                self._tallies[index] = tally

    def _guarded(self, index: int, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except (Exception, SystemExit) as error:
            name = self._hooks[index].name
            log.exception("The hook %s failed", name)
            self._tallies.pop(index, None)
            self._warn(
                f"The hook {name} failed, and its scores are left out: {type(error).__name__}: {error}"
            )
            return None

    def add(self, scored: Scored) -> None:
        for index, tally in list(self._tallies.items()):
            self._guarded(index, tally.add, scored)

    def scores(self) -> dict[str, float]:
        each = [self._guarded(index, tally.scores) or {} for index, tally in list(self._tallies.items())]
        return {name: value for scores in each for name, value in scores.items()}
