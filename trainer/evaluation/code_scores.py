"""pass@k and execution accuracy: turning generated text into a program, and counting those that pass."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardrun.trainer.config.job import Hook
from shardrun.trainer.data.readers.rows import keyed, structured
from shardrun.trainer.evaluation.metrics import Scored
from shardrun.trainer.evaluation.sandbox import run_program
from shardrun.trainer.planning.host import local_host

_FENCED = re.compile(
    r"^[ \t]*```(?:python3?|py)?[ \t]*\r?\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE | re.I
)
# Where a model that was asked for a function's body has gone on to something else.
_AFTER_THE_BODY = re.compile(r"\n(?:```|if __name__|print\(|assert |#)")


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that at least one of k samples passes, by the unbiased estimator of Chen et al. (2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _lines(value: Any) -> list[str]:
    value = structured(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    return [str(line) for line in value] if isinstance(value, list) else [str(value)] if value else []


def tests_of(row: dict[str, Any]) -> list[str]:
    """The row's test code after its set-up lines, from HumanEval's or MBPP's columns. Empty if it has no tests."""
    tests = [line for name in ("test", "tests", "test_list") for line in _lines(row.get(name))]
    if tests and row.get("entry_point") and re.search(r"^def check\(", "\n".join(tests), re.MULTILINE):
        tests.append(f"check({row['entry_point']})")
    return tests and [*_lines(row.get("test_imports")), *_lines(row.get("test_setup_code")), *tests]


def code_of(text: str, row: dict[str, Any]) -> str:
    """Extracts the program from generated text: an indented function body, a fenced block, or else all of it.

    In a row with an `entry_point`, as in HumanEval, the row's prompt goes before it.
    """
    prompt = str(row.get("prompt") or "") if row.get("entry_point") else ""
    is_body = bool(prompt) and text.lstrip("\r\n")[:1] in (" ", "\t")
    if is_body:
        return prompt + _AFTER_THE_BODY.split(text)[0]
    fenced = _FENCED.search(text)
    return f"{prompt}\n{fenced[1] if fenced else text}"


def passes(text: str, scored: Scored, seconds: float) -> bool:
    """Whether the generated program passes the row's tests or, without tests, prints what its reference prints."""
    row = keyed(scored["row"])
    if tests := tests_of(row):
        return run_program("\n".join([code_of(text, row), *tests]), seconds).passed
    wanted = run_program(code_of(scored["references"][0], row), seconds)
    if not wanted.passed or not wanted.output.strip():
        raise ValueError(
            f"{scored['origin']} has no `test` or `test_list` column, and its reference prints nothing"
        )
    found = run_program(code_of(text, row), seconds)
    return found.passed and found.output.split() == wanted.output.split()


class ExecutionAccuracy:
    """The fraction of rows whose generated program passes."""

    def __init__(self, hook: Hook) -> None:
        self._seconds, self._passed, self._rows = hook.timeout, 0, 0

    def add(self, scored: Scored) -> None:
        scored["passed"] = passes(scored["prediction"], scored, self._seconds)
        self._passed, self._rows = self._passed + scored["passed"], self._rows + 1

    def scores(self) -> dict[str, float]:
        return {"execution_accuracy": self._passed / self._rows}


def sampling_of(hook: Hook) -> tuple[int, float]:
    """How many generations pass@k takes of each row, and at what temperature."""
    count = hook.samples or max(hook.k)
    return count, hook.temperature if hook.temperature is not None else 0.8 if count > 1 else 0.0


class PassAtK:
    """The mean pass@k over rows, for each of the hook's `k` that does not exceed its number of samples."""

    def __init__(self, hook: Hook) -> None:
        self._seconds, self._rows = hook.timeout, 0
        self._count = sampling_of(hook)[0]
        self._sums = {k: 0.0 for k in hook.k if k <= self._count}

    def add(self, scored: Scored) -> None:
        samples = scored.get("samples") or [scored["prediction"]] * self._count
        distinct = list(dict.fromkeys(samples))
        with ThreadPoolExecutor(local_host().cores) as pool:
            passed = pool.map(lambda text: passes(text, scored, self._seconds), distinct)
            verdicts = dict(zip(distinct, passed, strict=True))
        scored["samples_passed"] = sum(verdicts[text] for text in samples)
        self._rows += 1
        for k in self._sums:
            self._sums[k] += pass_at_k(len(samples), scored["samples_passed"], k)

    def scores(self) -> dict[str, float]:
        return {f"pass@{k}": total / self._rows for k, total in self._sums.items()}
