"""A diffusion answer on a terminal: final text, then the canvas filling in after it."""

import os
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import TextIO

from rich.cells import cell_len

from tilefill.cli.output import inert
from tilefill.model.results import Cell, Chunk

_MASK = "░"
_TAB_STOP = 8
# SGR codes: an attribute, which tells states apart by itself, and a colour.
_LOOKS = {
    "masked": ("2", "39"),  # dim
    "draft": ("3", "33"),  # italic, yellow
    "visible": ("4", "36"),  # underlined, cyan
    "stable": ("1", "32"),  # bold, green
    "revised": ("7", "35"),  # inverse, magenta; on top of the state's look
}
# Erasing downwards starts one column in, because from the top left corner tmux first copies the screen to its history.
_ERASE = "\r\x1b[K\x1b[C\x1b[J\r"
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"

_Row = list[tuple[str, str]]
"""Characters, each with its SGR codes."""


class CanvasView:
    """Whole lines of final text are written once, and the terminal wraps them. The rest is a preview.

    The cursor rests at the preview's start, so erasing never depends on how wide the terminal draws a character.
    """

    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._open_line = ""
        self._coloured = not os.environ.get("NO_COLOR")

    def show(self, chunk: Chunk) -> None:
        lines, newline, self._open_line = (self._open_line + inert(chunk.text)).rpartition("\n")
        rows = self._preview(chunk.canvas)
        back_up = f"\x1b[{len(rows) - 1}A" if len(rows) > 1 else ""
        drawing = "\n".join(map(_drawn, rows))
        self._write(f"{_ERASE}{lines}{newline}{_WRAP_OFF}{drawing}{_WRAP_ON}{back_up}\r")

    def close(self) -> None:
        self._write(_ERASE + (self._open_line and f"{self._open_line}\n"))

    def _preview(self, canvas: Sequence[Cell]) -> list[_Row]:
        columns, lines = os.get_terminal_size(self._terminal.fileno())
        width, height = max(1, (columns or 80) - 1), max(1, (lines or 24) - 1)
        final = [(self._open_line, "")]
        cells = [(_MASK if cell.state == "masked" else inert(cell.text), self._look(cell)) for cell in canvas]
        rows = _wrapped(final + cells, width)
        # A row that scrolled off could not be erased, so show a windowful around the place where the canvas begins.
        frontier = len(_wrapped(final, width)) - 1
        top = max(0, min(frontier - height // 3, len(rows) - height))
        return rows[top : top + height]

    def _look(self, cell: Cell) -> str:
        looks = [_LOOKS[cell.state], *([_LOOKS["revised"]] if cell.revised else [])]
        return ";".join(f"{attribute};{colour}" if self._coloured else attribute for attribute, colour in looks)

    def _write(self, text: str) -> None:
        self._terminal.write(text)
        self._terminal.flush()


def _wrapped(spans: Iterable[tuple[str, str]], width: int) -> list[_Row]:
    rows: list[_Row] = [[]]
    column = 0
    for text, look in spans:
        for character in text:
            shown = " " * (_TAB_STOP - column % _TAB_STOP) if character == "\t" else character
            if character == "\n" or column + cell_len(shown) > width:
                rows.append([])
                column = 0
            if character != "\n":
                rows[-1].append((shown, look))
                column += cell_len(shown)
    return rows


def _drawn(row: _Row) -> str:
    runs = ((look, "".join(character for character, _ in run)) for look, run in groupby(row, itemgetter(1)))
    return "".join(f"\x1b[{look}m{text}\x1b[0m" if look else text for look, text in runs)
