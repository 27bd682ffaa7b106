"""The tables and failure details that the command prints."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .._describe import printable
from .._run.results import Report, Result, Status
from . import layout

STYLES = {
    Status.PASSED: "green",
    Status.FAILED: "bold red",
    Status.KNOWN: "yellow",
    Status.FIXED: "magenta",
    Status.REPORTED: "cyan",
    Status.NOT_RUN: "dim",
}
LISTED_IDS = 3


def show(reports: list[Report], console: Console) -> None:
    for grid in layout.grids(reports):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
        for heading in ("check", *grid.columns):
            table.add_column(Text(printable(heading)), overflow="fold", no_wrap=heading == "check")
        for check, cells in grid.rows():
            texts = [Text(layout.cell_text(cell), STYLES[cell.status] if cell else "") for cell in cells]
            table.add_row(check, *texts)
        _say(console, grid.title, "bold")
        console.print(table, "")
    _say(console, layout.LEGEND, "dim")

    for report in reports:
        prefix = f"{report.target}: " if len(reports) > 1 else ""
        for (status, note), results in layout.notes(report).items():
            _say(console, f"{status}: {prefix}{_ids(results)}: {note}", STYLES[status])
        for first, *others in layout.failures_by_cause(report):
            console.print()
            show_result(first, console, prefix)
            if others:
                _say(console, f"  {'same cause':<13} {_ids(others)}")
    console.print()
    for report in reports:
        _say(console, report.summary(), "bold green" if report.conforms else "bold red")


def show_result(result: Result, console: Console, prefix: str = "") -> None:
    _say(console, f"{result.status.upper()} {prefix}{result.id}", STYLES[result.status])
    for label, text in (result.failure.details() if result.failure else {}).items():
        _say(console, f"  {label:<13} {text}", "bold" if label == "likely cause" else "")


def _ids(results: list[Result]) -> str:
    more = f" and {len(results) - LISTED_IDS} more" if len(results) > LISTED_IDS else ""
    return ", ".join(result.id for result in results[:LISTED_IDS]) + more


def _say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(printable(text), style), soft_wrap=True)  # unwrapped, so commands can be copied
