"""Ctrl-C while Python starts or stops, when a KeyboardInterrupt would be swallowed or printed as a traceback."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 130


def exit_at_once(_signal: int, _frame: object) -> None:
    os._exit(INTERRUPTED)


@contextmanager
def nothing_to_clean_up() -> Iterator[None]:
    """For imports: an extension module that is interrupted as it loads reports an ImportError instead."""
    previous = signal.signal(signal.SIGINT, exit_at_once)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
