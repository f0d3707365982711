"""What the hardware models' commands share: comma lists in, and a table, JSON, CSV or a picture out."""

import csv
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import click

from tilefill.cli.options import Callback, json_option
from tilefill.cli.output import inert, print_json
from tilefill.errors import InvalidOption
from tilefill.plots import check_plot_path, new_figure, save_figure
from tilefill.tables import Columns, table_lines

Row = dict[str, Any]
_MAX_CASES = 10_000


class CommaList(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # generic only in newer clicks
    def __init__(self, item: Any) -> None:
        """`item` is a click type."""
        self._item = click.types.convert_type(item)
        self.name = f"{self._item.name.split()[0]},..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        parts = value if isinstance(value, tuple) else [part.strip() for part in str(value).split(",")]
        values = tuple(dict.fromkeys(self._item.convert(part, param, ctx) for part in parts))
        if any(isinstance(each, float) and not math.isfinite(each) for each in values):
            self.fail(f"{value!r:.40} is not finite", param, ctx)
        return values


def cases(**lists: Sequence[Any]) -> list[Row]:
    """Every combination; the last list varies fastest."""
    if (count := math.prod(map(len, lists.values()))) > _MAX_CASES:
        raise InvalidOption(f"the lists make {count} cases, over the limit of {_MAX_CASES}; shorten them")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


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
        if as_json:
            print_json({"results": rows})
        elif as_csv:
            _print_csv([dict(_flat(row)) for row in rows])
        else:
            lines = f"{report.title} (simulated)", "", *table_lines(report.columns, rows), *report.notes
            print(*map(inert, lines), sep="\n")

    return command


def _flat(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif not isinstance(value, list | tuple):
            yield prefix + key, value


def _print_csv(rows: list[Row]) -> None:
    def cell(value: Any) -> Any:
        # A spreadsheet would run a name that looks like a formula.
        return "'" * value.startswith(tuple("=+-@\t\r")) + inert(value) if isinstance(value, str) else value

    writer = csv.DictWriter(sys.stdout, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)


def _draw(report: Report, path: Path) -> None:
    """The longest numeric list runs along the bottom, and each combination of the others has a line."""
    rows = [dict(_flat(row)) for row in report.rows]
    values: dict[str, list[Any]] = {key: list(dict.fromkeys(row.get(key) for row in rows)) for key in report.inputs}
    swept = [key for key in values if len(values[key]) > 1]
    along = max(swept or values, key=lambda key: (isinstance(values[key][0], int | float), len(values[key])))
    lines: dict[str, list[Row]] = {}
    for row in rows:
        lines.setdefault(", ".join(f"{key} {row.get(key)}" for key in swept if key != along), []).append(row)
    numeric = isinstance(values[along][0], int | float)
    figure = new_figure(f"{report.title} (simulated)", 4.5 * len(report.plotted), 4)
    for axes, (label, keys) in zip(
        figure.subplots(1, len(report.plotted), squeeze=False)[0], report.plotted.items(), strict=True
    ):
        for (name, members), key in product(lines.items(), keys):
            points = [
                (row[along] if numeric else _literal(row.get(along)), row[key])
                for row in members
                if row.get(key) is not None
            ]
            if points:
                legend = _literal(", ".join(filter(None, (key.partition(".")[0] * (len(keys) > 1), name))))
                axes.plot(
                    *zip(*(sorted(points) if numeric else points), strict=True), "o-" if numeric else "o", label=legend
                )
        if numeric and 0 < 8 * min(values[along]) <= max(values[along]):
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=along.replace("_", " "), ylabel=label, ylim=(0, None))
        axes.tick_params("x", labelrotation=0 if numeric else 30)
        if axes.get_legend_handles_labels()[1]:
            axes.legend(fontsize="small")
    save_figure(figure, path)


def _literal(text: object) -> str:
    return str(text).replace("$", r"\$")
