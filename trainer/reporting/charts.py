"""The geometry of a line chart: downsampling, axes and SVG paths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float | None]
"""A step and its value. None breaks the line."""

MOST_POINTS = 300
HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 220, 50, 14, 14, 24


@dataclass(frozen=True)
class Series:
    """The data of one line: one run's values by step."""

    label: str
    colour: int
    points: Sequence[Point]
    dots: bool = False
    """Whether to mark the points, for values that are not measured at every step."""


@dataclass(frozen=True)
class Line:
    """A series in SVG coordinates."""

    series: Series
    path: str
    band: str
    """For a downsampled line, the polygon between the minimum and the maximum of each bucket of steps."""
    dots: list[tuple[float, float]]
    readings: list[tuple[float, int, str]]
    """What hovering shows for each point: its x, its step, and its value as text."""


@dataclass(frozen=True)
class Chart:
    """A chart in SVG coordinates, ready for the page's template."""

    title: str
    width: int
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    restarts: list[tuple[float, int, int]]
    """The x, the step and the run's colour of each restart."""
    logarithmic: bool


def format_number(value: float) -> str:
    """Format a value in a few significant digits, with an exponent if it is very small or very large."""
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
    """Return evenly spaced round numbers that cover `low` to `high`."""
    if high - low <= 1e-3 * abs(high):
        margin = abs(high) * 0.01 or 1
        low, high = (low - margin if low else 0), high + margin
    rough = max((high - low) / 5, least_gap)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    return [index * gap for index in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def downsample(points: Sequence[Point]) -> list[tuple[float, tuple[float, float, float] | None]]:
    """Reduce the points to at most `MOST_POINTS` buckets, each as its last step and its (mean, min, max).

    The extremes keep a spike visible. A bucket without any value has None in their place.
    """
    size = max(1, math.ceil(len(points) / MOST_POINTS))
    buckets = []
    for start in range(0, len(points), size):
        part = points[start : start + size]
        values = [value for _, value in part if value is not None]
        spread = (sum(value / len(values) for value in values), min(values), max(values)) if values else None
        buckets.append((part[-1][0], spread))
    return buckets


def draw(
    title: str,
    all_series: Sequence[Series],
    restarts: Sequence[tuple[int, int]],
    last_step: int,
    width: int,
    from_zero: bool = False,
) -> Chart | None:
    """Lay out one chart, or return None if there is nothing to plot. `restarts` holds (step, colour) pairs."""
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
        buckets = downsample(series.points)
        known = [(step, spread) for step, spread in buckets if spread]
        path, dots = "", []
        for index, (step, spread) in enumerate(buckets):
            if spread:
                joined = index > 0 and buckets[index - 1][1]
                continued = index + 1 < len(buckets) and buckets[index + 1][1]
                path += f"{'L' if joined else 'M'}{x(step)} {y(spread[0])}"
                if (series.dots and len(known) <= 40) or not (joined or continued):
                    dots.append((x(step), y(spread[0])))
        outline = [f"{x(step)},{y(spread[2])}" for step, spread in known]
        outline += [f"{x(step)},{y(spread[1])}" for step, spread in reversed(known)]
        band = " ".join(outline) if len(buckets) < len(series.points) else ""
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
