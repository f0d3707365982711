"""Rows as aligned text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Columns = Mapping[str, Callable[[dict[str, Any]], str]]
"""For each title, how a row fills that cell. A column that every row leaves empty is dropped."""


def table_lines(columns: Columns, rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    cells = [[title, *map(render, rows)] for title, render in columns.items() if any(map(render, rows))]
    for first, *rest in zip(*cells, strict=True):
        aligned = (cell.rjust(max(map(len, column))) for cell, column in zip(rest, cells[1:], strict=True))
        yield "  ".join([first.ljust(max(map(len, cells[0]))), *aligned]).rstrip()
