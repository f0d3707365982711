"""Lets one thread at a time drive the engine, and keeps Ctrl-C from landing in the middle of its bookkeeping."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def _interrupts_deferred() -> Iterator[list[int]]:
    """Yields the signals held back so far. A second Ctrl-C gets through, in case a decoder never yields."""
    held: list[int] = []
    previous = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(previous):
        yield held
        return

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            previous(held.pop(), frame)
        else:
            held.append(number)

    try:
        signal.signal(signal.SIGINT, hold)
        yield held
    finally:
        signal.signal(signal.SIGINT, previous)
        if held:
            previous(held.pop(), None)


class Turn:
    def __init__(self) -> None:
        self.taken = False
        self._changed = threading.Condition()

    def run(self, action: Callable[[], None], unless: Callable[[], bool] = lambda: False) -> None:
        """Wait for the turn and act, unless the need passes first."""
        with _interrupts_deferred() as held:
            with self._changed:
                self._changed.wait_for(lambda: not self.taken or held or unless())
                if self.taken or unless():
                    return
                self.taken = True
            try:
                action()
            finally:
                with self._changed:
                    self.taken = False
                    self._changed.notify_all()
