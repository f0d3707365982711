"""Prompts from files and pipes."""

import re
import sys
from pathlib import Path

from tilefill.errors import InvalidOption
from tilefill.files import decode_text, read_text
from tilefill.model.options import MAX_PROMPT_BYTES


def prompt_from_file(path: Path) -> str:
    return _as_typed(read_text(path, limit=MAX_PROMPT_BYTES), str(path))


def prompt_from_stdin() -> str:
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise InvalidOption(f"standard input is over the limit of {MAX_PROMPT_BYTES >> 20} MiB; send a shorter prompt")
    return _as_typed(decode_text(data, "standard input"), "standard input")


def _as_typed(text: str, name: str) -> str:
    """Line endings and blank lines at either end are the editor's doing, yet they would change the answer."""
    lines = re.split(r"\r\n?|\n", text)
    written = [number for number, line in enumerate(lines) if line.strip()]
    if not written:
        raise InvalidOption(f"{name} is empty; put some text in it")
    return "\n".join(lines[written[0] : written[-1] + 1])
