"""A sweep's results as a table, JSON, CSV or a picture."""

import csv
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import click

from tilefill.cli.options import Callback, json_option
from tilefill.cli.output import inert, print_json
from tilefill.cli.sim.sweep import Row, flattened, swept_keys
from tilefill.errors import InvalidOption
from tilefill.plots import check_plot_path, new_figure, save_figure
from tilefill.progress import notice
from tilefill.tables import Columns, table_lines

_MARKERS = "os^vD<>x+"
"""Drawn hollow, so that equal points show through each other. Their count shares no factor with the ten colours."""
_LEGEND_LINES = 40


@dataclass(frozen=True)
class Report:
    title: str
    rows: list[Row]
    """A row may nest dictionaries, which CSV and pictures name as `outer.inner`. Only JSON has its lists."""
    inputs: Sequence[str]
    """The keys that can be swept."""
    columns: Columns
    plotted: Mapping[str, Sequence[str]]
    """For each panel's label, the keys that it draws."""
    notes: Sequence[str] = ()
    """Lines below the table."""
    caveats: Sequence[str] = ()
    """For standard error, whatever the output's form. Each is said once."""


def reporting(simulate: Callable[..., Report]) -> Callback:
    """Adds the output flags to a command that returns its report."""

    @json_option
    @click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
    @click.option("--plot", "picture", type=Path, metavar="FILE", help="Draw the sweep, as PNG, SVG or PDF.")
    @functools.wraps(simulate)
    def command(as_json: bool, as_csv: bool, picture: Path | None, **arguments: Any) -> None:
        if as_json and as_csv:
            raise InvalidOption("--json and --csv both take standard output; drop one of the two")
        if picture:
            check_plot_path(picture)
        report = simulate(**arguments)
        rows = [row | {"source": "simulated"} for row in report.rows]
        if picture:
            _draw(report, picture)
        for caveat in dict.fromkeys(report.caveats):
            notice(inert(caveat))
        if as_json:
            print_json({"results": rows})
        elif as_csv:
            _print_csv([dict(flattened(row)) for row in rows])
        else:
            lines = f"{report.title} (simulated)", "", *table_lines(report.columns, rows), *report.notes
            print(*map(inert, lines), sep="\n")

    return command


def _print_csv(rows: list[Row]) -> None:
    def safe(value: Any) -> Any:
        # A spreadsheet would run a name that looks like a formula.
        return "'" * value.startswith(tuple("=+-@\t\r")) + inert(value) if isinstance(value, str) else value

    writer = csv.DictWriter(sys.stdout, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: safe(value) for key, value in row.items()} for row in rows)


def _draw(report: Report, path: Path) -> None:
    """The longest numeric list runs along the bottom, and each combination of the others has a line."""
    rows = [dict(flattened(row)) for row in report.rows]
    swept = swept_keys(rows, report.inputs)
    choices = swept or {key: [rows[0][key]] for key in report.inputs if rows[0].get(key) is not None}
    along = max(choices, key=lambda key: (isinstance(choices[key][0], int | float), len(choices[key])))
    ticks, numeric = choices[along], isinstance(choices[along][0], int | float)
    lines: dict[str, list[Row]] = {}
    for row in rows:
        name = ", ".join(f"{key} {row[key]}" for key in swept if key != along and row[key] is not None)
        # A row that the bottom's key does not apply to holds all along it.
        lines.setdefault(name, []).extend(row | {along: at} for at in ticks if row[along] in (at, None))
    figure = new_figure(f"{report.title} (simulated)", 4.5 * len(report.plotted), 4)
    legend = {}
    for axes, (label, keys) in zip(
        figure.subplots(1, len(report.plotted), squeeze=False)[0], report.plotted.items(), strict=True
    ):
        for number, ((name, members), key) in enumerate(product(lines.items(), keys)):
            points = [
                (row[along] if numeric else _literal(row[along]), row[key])
                for row in members
                if row.get(key) is not None
            ]
            if points:
                style = f"C{number % 10}{_MARKERS[number % len(_MARKERS)]}{'-' * numeric}"
                (line,) = axes.plot(*zip(*(sorted(points) if numeric else points), strict=True), style, mfc="none")
                if text := ", ".join(filter(None, (key.partition(".")[0] * (len(keys) > 1), name))):
                    legend[_literal(text)] = line
        if numeric and 0 < 8 * min(ticks) <= max(ticks):
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=along.replace("_", " "), ylabel=label, ylim=(0, None))
        axes.tick_params("x", labelrotation=0 if numeric else 30)
    if legend:
        columns = len(report.plotted)
        figure.set_figheight(4 + 0.2 * min(math.ceil(len(legend) / columns), _LEGEND_LINES))
        figure.legend(legend.values(), list(legend), loc="outside lower center", ncols=columns, fontsize="small")
    save_figure(figure, path)


def _literal(text: object) -> str:
    return str(text).replace("$", r"\$")
