"""The one KV store: pages with reference counts, forked by copy-on-write and truncated for free."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from tilefill.errors import OutOfMemory
from tilefill.step import PAGE_SLOTS, pages_for


@dataclass(eq=False, slots=True)
class KvSequence:
    pages: list[int] = field(default_factory=list)
    length: int = 0
    """Slots below this have been written."""
    prefix: list[tuple[int, int]] = field(default_factory=list)
    """The leading tokens, with how far each saw. Their KV depends on nothing after them, so others can reuse it."""

    def closed_length(self, limit: int) -> int:
        """The longest part of the prefix, up to `limit`, in which no row saw past its end."""
        length = min(limit, len(self.prefix))
        while length and self.prefix[length - 1][1] != length:
            length -= 1
        return length

    def end_prefix_before(self, slot: int) -> None:
        del self.prefix[self.closed_length(slot) :]


class KvMemory(Protocol):
    def copy_page(self, source: int, target: int) -> None: ...

    def copy_slot(self, source: int, target: int) -> None: ...


class PagePool:
    def __init__(self, capacity: int, memory: KvMemory) -> None:
        self.capacity = capacity
        self.reclaim: Callable[[], bool] = lambda: False
        """Asked to release pages when none is free. Returns whether it had anything to release."""
        self._memory = memory
        self._references: list[int] = []
        # Lowest first, so that memory which has never been touched stays so.
        self._free: list[int] = []

    @property
    def in_use(self) -> int:
        return len(self._references) - len(self._free)

    def fork(self, source: KvSequence) -> KvSequence:
        for page in source.pages:
            self._references[page] += 1
        return KvSequence(list(source.pages), source.length, list(source.prefix))

    def truncate(self, sequence: KvSequence, length: int) -> None:
        while len(sequence.pages) > pages_for(length):
            self._release(sequence.pages.pop())
        sequence.length = min(sequence.length, length)
        sequence.end_prefix_before(length)

    def make_writable(self, sequence: KvSequence, slots: Iterable[int]) -> None:
        """Give the sequence pages of its own for these slots."""
        for index in sorted({slot // PAGE_SLOTS for slot in slots}):
            while index >= len(sequence.pages):
                sequence.pages.append(self._allocate())
            if self._references[shared := sequence.pages[index]] > 1:
                own = self._allocate()
                self._memory.copy_page(shared, own)
                sequence.pages[index] = own
                self._release(shared)

    def move(self, sequence: KvSequence, source: int, slot: int) -> None:
        self.make_writable(sequence, [slot])
        sequence.end_prefix_before(slot)
        self._memory.copy_slot(
            *(sequence.pages[at // PAGE_SLOTS] * PAGE_SLOTS + at % PAGE_SLOTS for at in (source, slot))
        )

    def _allocate(self) -> int:
        while self.in_use == self.capacity:
            if not self.reclaim():
                raise OutOfMemory(
                    f"all {self.capacity} KV pages are in use; ask for fewer answers or tokens, or use kv='q8'"
                )
        if not self._free:
            self._references.append(1)
            return len(self._references) - 1
        page = heapq.heappop(self._free)
        self._references[page] = 1
        return page

    def _release(self, page: int) -> None:
        self._references[page] -= 1
        if self._references[page] == 0:
            heapq.heappush(self._free, page)
