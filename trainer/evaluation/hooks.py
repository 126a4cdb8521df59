"""`eval.hooks`: extra scores of generated text. The hooks share one set of generations, and fail independently."""

import difflib
import inspect
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from shardrun.trainer.config.job import Hook, Job
from shardrun.trainer.data.tokenizer import Tokenizer
from shardrun.trainer.evaluation import tool_calls
from shardrun.trainer.evaluation.code_scores import ExecutionAccuracy, PassAtK, sampling_of
from shardrun.trainer.evaluation.metrics import Metric, Scored
from shardrun.trainer.evaluation.text_overlap import Bleu, Rouge
from shardrun.trainer.util.decoding import print_once
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.packages import require_package
from shardrun.trainer.util.user_code import load_function

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"(?P<sign>-?)\$?(?P<whole>[1-9]\d{0,2}(?:,\d{3})+|\d+)(?P<fraction>\.\d+)?\.?")


def _plain_number(answer: str) -> str:
    """Spells a number one way, so that `$1,000.00` equals `1000`. Any other answer stays as it is."""
    if not (match := _NUMBER.fullmatch(answer)):
        return answer
    return match["sign"] + match["whole"].replace(",", "") + (match["fraction"] or "").rstrip("0").rstrip(".")


class ExactMatch:
    """The fraction of predictions that equal a reference, after the hook's `pattern` has extracted each answer."""

    def __init__(self, hook: Hook) -> None:
        self._pattern = re.compile(hook.pattern) if hook.pattern else None
        self._right = self._rows = 0

    def _answer(self, text: str) -> str | None:
        """The pattern's last match, or that match's first group if it has one. None if nothing matches."""
        if self._pattern is None:
            return text.strip()
        matches = list(self._pattern.finditer(text))
        return (matches[-1][min(1, self._pattern.groups)] or "").strip() if matches else None

    def add(self, scored: Scored) -> None:
        # A reference may be the bare answer, which the pattern does not match.
        wanted = [self._answer(text) or text.strip() for text in scored["references"]]
        answer = self._answer(scored["prediction"])
        if self._pattern and answer:
            answer, wanted = _plain_number(answer), list(map(_plain_number, wanted))
        self._right += answer in wanted
        self._rows += 1

    def scores(self) -> dict[str, float]:
        return {"exact_match": self._right / self._rows}


class CustomHook:
    """The user's `module:function`. It is called once with all the rows, so this hook holds them in memory."""

    def __init__(self, hook: Hook) -> None:
        self._function, self._name = load_function(hook.name), hook.name.rpartition(":")[2]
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


_BUILT_IN: dict[str, Callable[[Hook], Metric]] = {
    "exact_match": ExactMatch,
    "bleu": lambda _: Bleu(),
    "rouge": lambda _: Rouge(),
    "pass@k": PassAtK,
    "execution_accuracy": ExecutionAccuracy,
    tool_calls.HOOK: lambda _: tool_calls.ToolCalls(),
}
_OPTIONS = {
    "exact_match": ("pattern",),
    "pass@k": ("k", "samples", "temperature", "timeout"),
    "execution_accuracy": ("timeout",),
}
_RUN_CODE = ("pass@k", "execution_accuracy")


def sampling(job: Job) -> tuple[int, float]:
    """The samples to draw for each row besides the greedy generation, and their temperature."""
    asked = [sampling_of(hook) for hook in job.eval.hooks if hook.name == "pass@k"]
    return asked[0] if asked and asked[0][1] > 0 else (0, 0.0)


def unused_options(job: Job) -> list[str]:
    """Describes each option of one built-in hook that the job gives to another."""
    findings = []
    for hook in (hook for hook in job.eval.hooks if hook.name in _BUILT_IN):
        for option in hook.model_dump(exclude_defaults=True, exclude={"name"}):
            takers = [name for name, options in _OPTIONS.items() if option in options]
            if takers and hook.name not in takers:
                findings.append(
                    f"eval.hooks: {hook.name} does not use its option {option!r}, which is for {' and '.join(takers)}."
                )
    return findings


def check_hooks(job: Job) -> None:
    """Raises `UserError` for a hook that cannot work, so that the job fails before it trains."""
    for finding in unused_options(job):  # A new run is refused for these, but a stored one must go on.
        print_once(finding)
    names = [hook.name for hook in job.eval.hooks]
    if names and not job.traits.generates:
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
        if hook.name == "rouge":
            require_package("nltk", "eval.hooks: rouge")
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
                load_function(hook.name)
        except Exception as error:  # The user's module runs as it is imported.
            raise UserError(
                f"eval.hooks: {hook.name} cannot be set up ({type(error).__name__}: {error}). Fix it or remove it."
            ) from None


def check_hooks_on(job: Job, tokenizer: Tokenizer) -> None:
    """Raises `UserError` for a hook that cannot work with this tokenizer's chat template."""
    asked = any(hook.name == tool_calls.HOOK for hook in job.eval.hooks)
    if asked and (cause := tool_calls.why_unscorable(tokenizer.template)):
        raise UserError(cause)


class Hooks:
    """All the job's hooks as one `Metric`. A hook that raises is dropped with a warning, and the others go on."""

    def __init__(self, job: Job, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._metrics: dict[int, Metric] = {}
        self._hooks = job.eval.hooks
        for index, hook in enumerate(self._hooks):
            if metric := self._guarded(index, _BUILT_IN.get(hook.name, CustomHook), hook):
                self._metrics[index] = metric

    def _guarded(self, index: int, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except (Exception, SystemExit) as error:  # A hook may run the user's code.
            name = self._hooks[index].name
            log.exception("The hook %s failed", name)
            self._metrics.pop(index, None)
            self._warn(
                f"The hook {name} failed, and its scores are left out: {type(error).__name__}: {error}"
            )
            return None

    def add(self, scored: Scored) -> None:
        for index, metric in list(self._metrics.items()):
            self._guarded(index, metric.add, scored)

    def scores(self) -> dict[str, float]:
        for metric in self._metrics.values():
            if isinstance(metric, tool_calls.ToolCalls) and metric.warning:
                self._warn(metric.warning)
        each = [self._guarded(index, metric.scores) or {} for index, metric in list(self._metrics.items())]
        return {name: value for scores in each for name, value in scores.items()}
