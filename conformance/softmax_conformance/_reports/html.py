"""The report for people: one file, with no scripts and nothing to fetch."""

from collections.abc import Iterable
from html import escape
from importlib import resources

from .._describe import printable
from .._run.results import Report, Result
from . import layout, plots

HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width"><title>Softmax conformance</title>"""


def render(reports: list[Report]) -> str:
    body = ["<h1>Softmax conformance</h1>"]
    for report in reports:
        body.append(_element("p", report.summary(), "verdict passed" if report else "verdict failed"))
    for report in reports:
        for group in layout.failures_by_cause(report):
            body += [_failure(report, result, is_open=result is group[0]) for result in group]
    legend = _element("p", layout.LEGEND, "legend")
    for grid in layout.grids(reports):
        body += [_element("h2", grid.title), _plots(grid), _table(grid), legend]
    notes = [
        _element("li", f"{report.target}, {status}: {note} ({', '.join(result.id for result in results)})")
        for report in reports
        for (status, note), results in layout.notes(report).items()
    ]
    if notes:
        body += ["<h2>Notes</h2><ul>", *notes, "</ul>"]
    style = resources.files(__package__).joinpath("report.css").read_text("utf-8")
    return "\n".join([HEAD, f"<style>{style}</style>", *body, "</html>\n"])


def _element(tag: str, text: str, style: str = "") -> str:
    """The one way in for text that came from a user or a target."""
    attribute = f' class="{style}"' if style else ""
    return f"<{tag}{attribute}>{escape(printable(text))}</{tag}>"


def _failure(report: Report, result: Result, *, is_open: bool) -> str:
    assert result.failure is not None
    summary = _element("summary", f"{report.target}: {result.id}")
    details = result.failure.details()
    lines = "".join(_element("dt", label) + _element("dd", text) for label, text in details.items())
    return f"<details{' open' if is_open else ''}>{summary}<dl>{lines}</dl></details>"


def _table(grid: layout.Grid) -> str:
    rows = ["".join(_element("th", heading) for heading in ("check", *grid.columns))]
    rows += [_element("th", check) + "".join(map(_cell, cells)) for check, cells in grid.rows()]
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _cell(result: Result | None) -> str:
    return _element("td", layout.cell_text(result), result.status.name.lower() if result else "")


def _plots(grid: layout.Grid) -> str:
    columns = [column.values() for column in grid.columns.values()]
    by_length = [_worst(result.ulps_by_length for result in column) for column in columns]
    by_spread = [_worst(result.ulps_by_spread for result in column) for column in columns]
    if not any(by_length):
        return ""
    key = "".join(
        f'<b style="color:{plots.colour(index)}">&#9679;</b> {_element("span", name)} '
        for index, name in enumerate(grid.columns)
    )
    figures = plots.scatter(by_length, "row length") + plots.scatter(by_spread, "spread (max - min)")
    return f"<figure>{figures}<figcaption>{key}</figcaption></figure>"


def _worst(all_points: Iterable[plots.Points]) -> plots.Points:
    worst: plots.Points = {}
    for points in all_points:
        worst |= {x: max(y, worst.get(x, 0)) for x, y in points.items()}
    return worst
