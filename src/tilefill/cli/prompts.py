"""Prompts from files and pipes."""

import select
import sys
from contextlib import suppress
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


def stdin_has_unread_input() -> bool:
    """Never waits: a parent process may leave standard input open and silent."""
    with suppress(OSError, ValueError, AttributeError):
        ready = not sys.stdin.isatty() and select.select([sys.stdin], [], [], 0)[0]
        return bool(ready and sys.stdin.buffer.peek(1))  # type: ignore[union-attr]
    return False


def _as_typed(text: str, name: str) -> str:
    """Line endings are the editor's choice, not the writer's, yet they change the tokens and so the answer."""
    if "\0" in text:
        raise InvalidOption(f"{name} holds NUL bytes, so it is not plain text; save it as UTF-8 text")
    if not text.strip():
        raise InvalidOption(f"{name} is empty; put some text in it")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
