"""Log-log scatter plots as inline SVG."""

import math
from collections.abc import Callable

Points = dict[float, float]

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 58, 505, 12, 255
LOWEST, HIGHEST = 0.1, 1e9  # errors beyond these, infinite ones too, sit on the frame
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
MAX_TICKS = 7
Y_LABEL = "worst error (ULP)"


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def scatter(series: list[Points], x_label: str) -> str:
    series = [{x: min(max(y, LOWEST), HIGHEST) for x, y in points.items()} for points in series]
    place_x, x_ticks = _axis([x for points in series for x in points], LEFT, RIGHT)
    place_y, y_ticks = _axis([y for points in series for y in points.values()], BOTTOM, TOP)
    parts = [f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="worst error against {x_label}">']
    for tick in x_ticks:
        parts.append(f'<path class="grid" d="M{place_x(tick)} {TOP}V{BOTTOM}"/>')
        parts.append(_text(_label(tick), place_x(tick), BOTTOM + 17))
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{LEFT} {place_y(tick)}H{RIGHT}"/>')
        parts.append(_text(_label(tick), LEFT - 7, place_y(tick) + 4, anchor="end"))
    parts.append(_text(x_label, (LEFT + RIGHT) / 2, HEIGHT - 6))
    parts.append(f'<g transform="translate(13 {BOTTOM / 2}) rotate(-90)">{_text(Y_LABEL, 0, 0)}</g>')
    for index, points in enumerate(series):
        parts.append(f'<g fill="{colour(index)}" fill-opacity="0.7">')
        parts += [
            f'<circle cx="{place_x(x)}" cy="{place_y(y)}" r="3"><title>{x:g}: {y:.3g} ULP</title></circle>'
            for x, y in sorted(points.items())
        ]
        parts.append("</g>")
    return "".join(parts) + "</svg>"


def _axis(values: list[float], start: int, end: int) -> tuple[Callable[[float], float], list[float]]:
    low = math.floor(math.log10(min(values)))
    decades = max(1, math.ceil(math.log10(max(values))) - low)
    ticks = [10.0**power for power in range(low, low + decades + 1, math.ceil(decades / MAX_TICKS))]
    return lambda value: round(start + (end - start) * (math.log10(value) - low) / decades, 1), ticks


def _text(text: str, x: float, y: float, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'


def _label(tick: float) -> str:
    return f"{tick:g}" if tick < 1e4 else f"1e{math.log10(tick):.0f}"
