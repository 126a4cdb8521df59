"""The geometry of a line chart: thinning, axes and SVG paths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float | None]
"""A step and its value. None breaks the line."""

MOST_POINTS = 300
HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 220, 50, 14, 14, 24


@dataclass(frozen=True)
class Series:
    label: str
    colour: int
    points: Sequence[Point]
    dots: bool = False
    """For values measured now and then, not at each step."""


@dataclass(frozen=True)
class Line:
    series: Series
    path: str
    band: str
    """Around a thinned line: the least and the most of the steps that each point stands for."""
    dots: list[tuple[float, float]]
    readings: list[tuple[float, int, str]]
    """For the pointer: x, the step, and the value as text."""


@dataclass(frozen=True)
class Chart:
    title: str
    width: int
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    restarts: list[tuple[float, int, int]]
    """x, the step and the run's colour."""
    logarithmic: bool


def format_number(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e9:
        mantissa, _, exponent = f"{value:.2e}".partition("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _tick_label(value: float) -> str:
    for suffix, factor in (("M", 1e6), ("k", 1e3)):
        if factor <= abs(value) < 1e9:
            return f"{value / factor:.5g}{suffix}"
    return format_number(value)


def ticks(low: float, high: float, least_gap: float = 0.0) -> list[float]:
    """Round numbers, from at most `low` to at least `high`."""
    if high - low <= 1e-3 * abs(high):
        margin = abs(high) * 0.01 or 1
        low, high = (low - margin if low else 0), high + margin
    rough = max((high - low) / 5, least_gap)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    return [index * gap for index in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def thinned(points: Sequence[Point]) -> list[tuple[float, tuple[float, float, float] | None]]:
    """Each stretch of steps as its last step with its mean, least and most, so that a spike stays visible."""
    size = max(1, math.ceil(len(points) / MOST_POINTS))
    stretches = []
    for start in range(0, len(points), size):
        part = points[start : start + size]
        values = [value for _, value in part if value is not None]
        spread = (sum(value / len(values) for value in values), min(values), max(values)) if values else None
        stretches.append((part[-1][0], spread))
    return stretches


def draw(
    title: str,
    all_series: Sequence[Series],
    restarts: Sequence[tuple[int, int]],
    last_step: int,
    width: int,
    from_zero: bool = False,
) -> Chart | None:
    """`restarts` are steps with their runs' colours. None when there is nothing to plot."""
    values = sorted(value for series in all_series for _, value in series.points if value is not None)
    if not values:
        return None
    low, high = values[0], values[-1]
    # On a linear axis, one spike would flatten all the rest.
    logarithmic = low > 0 and high > 30 * values[len(values) // 2]
    if logarithmic:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        levels = ticks(first, last, least_gap=1)
    else:
        levels = ticks(min(0, low) if from_zero else low, high)
    last_step = max(1, last_step)

    def x(step: float) -> float:
        return round(LEFT + (width - LEFT - RIGHT) * step / last_step, 1)

    def height(level: float) -> float:
        share = (level - levels[0]) / (levels[-1] - levels[0])
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * share, 1)

    def y(value: float) -> float:
        return height(math.log10(value) if logarithmic else value)

    def line(series: Series) -> Line:
        stretches = thinned(series.points)
        known = [(step, spread) for step, spread in stretches if spread]
        path, dots = "", []
        for index, (step, spread) in enumerate(stretches):
            if spread:
                joined = index > 0 and stretches[index - 1][1]
                continued = index + 1 < len(stretches) and stretches[index + 1][1]
                path += f"{'L' if joined else 'M'}{x(step)} {y(spread[0])}"
                if (series.dots and len(known) <= 40) or not (joined or continued):
                    dots.append((x(step), y(spread[0])))
        outline = [f"{x(step)},{y(spread[2])}" for step, spread in known]
        outline += [f"{x(step)},{y(spread[1])}" for step, spread in reversed(known)]
        band = " ".join(outline) if len(stretches) < len(series.points) else ""
        readings = [(x(step), int(step), format_number(spread[0])) for step, spread in known]
        return Line(series, path, band, dots, readings)

    return Chart(
        title,
        width,
        [line(series) for series in all_series if series.points],
        [(x(step), _tick_label(step)) for step in ticks(0, last_step, least_gap=1) if step <= last_step],
        [(height(level), _tick_label(10 ** min(level, 308) if logarithmic else level)) for level in levels],
        [(x(step), step, colour) for step, colour in restarts if step <= last_step],
        logarithmic,
    )
