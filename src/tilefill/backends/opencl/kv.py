"""The device's KV pages: a buffer for each layer, which grows as pages are first used."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from tilefill.backends.accelerator import Halves
from tilefill.backends.opencl.driver import Queue
from tilefill.graph.spec import ModelSpec
from tilefill.step import PAGE_SLOTS, pages_for
from tilefill.tiles.formats import TILE


def pick_rows(
    queue: Queue, rows: tuple[cl.Buffer, int, int], words: int, spread: cl.Buffer, packed: cl.Buffer, back: bool = False
) -> None:
    """`rows` is a buffer, the place in it of a list of rows, and the list's length."""
    listed, first, count = rows
    queue.kernel("rows.cl", "pick_rows")((words, count), (TILE, 1), listed, first, spread, packed, int(back))


class KvStore:
    def __init__(self, queue: Queue, spec: ModelSpec, pages: int) -> None:
        self._queue, self._pages, self._held = queue, pages, 1
        self._entry = 2, spec.kv_heads, spec.head_dim
        self._slot_bytes = 4 * spec.kv_heads * spec.head_dim
        self.layers = [queue.zeros(PAGE_SLOTS * self._slot_bytes) for _ in range(spec.layers)]

    def reserve(self, pages: int) -> None:
        if pages > self._pages:
            raise ValueError("a KV page is out of range")
        if pages <= self._held:
            return
        pages = min(self._pages, max(pages, self._held * 3 // 2))
        for layer, old in enumerate(self.layers):
            new = self._queue.zeros(pages * PAGE_SLOTS * self._slot_bytes)
            self._queue.copy(old, 0, new, 0, self._held * PAGE_SLOTS * self._slot_bytes)
            # Waiting holds only one layer twice, and keeps the old one if the new cannot be had.
            self._queue.latest.wait()
            self.layers[layer] = new
        self._held = pages

    def copy(self, source: int, target: int, slots: int) -> None:
        self._reserve_slots([source, target, max(source, target) + slots - 1])
        size = self._slot_bytes
        for buffer in self.layers if source != target else ():
            self._queue.copy(buffer, source * size, buffer, target * size, slots * size)

    def read(self, slots: Sequence[int]) -> Halves:
        queue, words = self._queue, self._slot_bytes // 4
        entries = np.empty((len(slots), len(self.layers), *self._entry), np.float16)
        if len(slots):
            rows, packed = self._listed(slots), queue.scratch("entries", len(slots) * self._slot_bytes)
            for layer, buffer in enumerate(self.layers):
                pick_rows(queue, rows, words, buffer, packed)
                entries[:, layer] = queue.download(packed, len(slots) * words).view("<f2").reshape(-1, *self._entry)
        return entries

    def write(self, slots: Sequence[int], entries: Halves) -> None:
        if entries.shape != (len(slots), len(self.layers), *self._entry) or entries.dtype != np.float16:
            raise ValueError("the entries do not match the slots")
        if len(slots):
            rows = self._listed(slots)
            for layer, buffer in enumerate(self.layers):
                packed = self._queue.upload("entries", entries[:, layer])
                pick_rows(self._queue, rows, self._slot_bytes // 4, buffer, packed, back=True)

    def _listed(self, slots: Sequence[int]) -> tuple[cl.Buffer, int, int]:
        self._reserve_slots(slots)
        return self._queue.upload("slots", np.array(slots, np.int32)), 0, len(slots)

    def _reserve_slots(self, slots: Sequence[int]) -> None:
        if min(slots) < 0:
            raise ValueError("a KV page is out of range")
        self.reserve(pages_for(int(max(slots)) + 1))
