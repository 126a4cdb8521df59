"""The HTML report: one self-contained file that needs no network."""

import base64
import hashlib
import json
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from shardrun.trainer.config.plan import Plan
from shardrun.trainer.reporting import charts
from shardrun.trainer.reporting.charts import Chart, Point, Series, draw, format_number
from shardrun.trainer.reporting.summary import (
    RunSummary,
    differing,
    is_number,
    side_by_side,
    summarize,
)
from shardrun.trainer.run.events import STEP_FIELDS, Event
from shardrun.trainer.run.files import write_text
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.units import format_duration, format_size

_COLOURS = 8
_WIDE, _NARROW = 520, 340
_MOST_SCORE_CHARTS = 12
_MOST_CHARACTERS = 1200
_NOT_PLOTTED = ("event", "step", "time", "examples", "loss")


def _points(events: Sequence[Event], value: str | Callable[[Event], Any]) -> list[Point]:
    found = [
        (event["step"], event.get(value) if isinstance(value, str) else value(event)) for event in events
    ]
    return [(step, number if is_number(number) else None) for step, number in found]


def _speed(event: Event) -> float | None:
    return event["tokens"] / event["seconds"] if event["seconds"] else None


def _charts(runs: Sequence[RunSummary]) -> list[Chart]:
    restarts = [(step, index % _COLOURS) for index, run in enumerate(runs) for step in run.restarts]
    last_step = max(run.step for run in runs)

    def lines(kind: str, value: str | Callable[[Event], Any]) -> list[Series]:
        return [
            Series(run.name, index % _COLOURS, _points(run.of(kind), value), dots=kind == "eval")
            for index, run in enumerate(runs)
        ]

    names = dict.fromkeys(name for run in runs for event in run.of("eval") for name in event)
    scores = [name for name in names if name not in _NOT_PLOTTED][:_MOST_SCORE_CHARTS]
    trained = dict.fromkeys(name for run in runs for event in run.of("step") for name in event)
    metrics = [name for name in trained if name not in STEP_FIELDS][:_MOST_SCORE_CHARTS]
    plots = [
        ("Training loss", lines("step", "loss"), _WIDE, False),
        ("Evaluation loss", lines("eval", "loss"), _WIDE, False),
        *((f"Training: {name}", lines("step", name), _NARROW, False) for name in metrics),
        *((f"Evaluation: {name}", lines("eval", name), _NARROW, False) for name in scores),
        ("Learning rate", lines("step", "learning_rate"), _NARROW, True),
        ("Gradient norm, before clipping", lines("step", "grad_norm"), _NARROW, True),
        ("Tokens/s", lines("step", _speed), _NARROW, True),
        ("Model FLOPs utilization", lines("step", "flops_utilization"), _NARROW, True),
        ("Peak memory, GiB", lines("step", lambda e: (e.get("peak_memory") or 0) / 2**30), _NARROW, True),
    ]
    drawn = (draw(title, series, restarts, last_step, width, zero) for title, series, width, zero in plots)
    return [chart for chart in drawn if chart]


def as_text(value: Any) -> str:
    """Format a value for a table, with floats rounded."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return format_number(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_exact_text(value: Any) -> str:
    """Format a job key's value without rounding, which could hide how two runs differ."""
    return repr(value) if isinstance(value, float) else as_text(value)


def _shortened(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else as_text(value)
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 10 else format_duration(seconds)


def _choices(plan: Plan) -> list[tuple[str, str, str]]:
    values = plan.model_dump()
    if plan.gradient_checkpointing:
        values["gradient_checkpointing"] = f"{plan.checkpointed_layers} of {plan.layers} layers"
    always = dict.fromkeys(("backend", "precision", "attention", "micro_batch_tokens"), "")
    return [(key, as_text(values.get(key, "")), reason) for key, reason in (always | plan.reasons).items()]


def _incidents(run: RunSummary) -> list[tuple[float, str]]:
    found = []
    for event in run.of("start")[1:]:
        layout = f"{event.get('backend')} on {event.get('world_size')} rank(s)"
        found.append((event["time"], f"Started again from step {event['step']}, as {layout}."))
    for event in run.of("out_of_memory"):
        changes = {key: value for key, value in event.items() if key not in ("event", "step", "rank", "time")}
        settings = ", ".join(f"{key}={as_text(value)}" for key, value in changes.items())
        found.append((event["time"], f"Out of memory at step {event.get('step')}; went on with {settings}."))
    found += [(e["time"], f"Requeued at step {e['step']}: {e['reason']}.") for e in run.of("requeue")]
    found += [(e["time"], f"Error: {e.get('message')}") for e in run.of("error")]
    if skipped := [event for event in run.of("step") if event.get("skipped")]:
        steps = ", ".join(str(event["step"]) for event in skipped[:20]) + (", …" if len(skipped) > 20 else "")
        found.append(
            (skipped[0]["time"], f"Skipped for a loss or gradient that is not finite: step {steps}.")
        )
    return sorted(found)


def render_report(runs: Sequence[RunSummary]) -> str:
    """Return the HTML page for one run, or for a comparison of several."""
    folder = files(__package__)
    template, style, script = (
        folder.joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html.jinja", "page.css", "page.js")
    )
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "text": as_text, "as_exact_text": as_exact_text, "shortened": _shortened, "size": format_size,
        "duration": _duration, "choices": _choices, "incidents": _incidents, "count": "{:,}".format,
        "file_name": lambda origin: Path(origin).name,
    }  # fmt: skip
    page = environment.from_string(template).render(
        runs=runs,
        charts=_charts(runs),
        frame=charts,
        colours=_COLOURS,
        wide=_WIDE,
        keys=differing([run.keys for run in runs]),
        scores=side_by_side([run.scores for run in runs]),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode("utf-8", errors="replace").decode()  # Generated text can hold half a surrogate pair.


def write_report(runs: Sequence[RunFolder], path: Path) -> None:
    write_text(path, render_report(summarize(runs)))
