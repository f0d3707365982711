"""What the engine asks of a back end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from tilefill.graph.ops import Graph
from tilefill.graph.spec import ModelSpec
from tilefill.step import PAGE_SLOTS, Answer, Query
from tilefill.tiles.layout import Tensor
from tilefill.tiles.quantize import Floats

KV_BITS = {"f16": 16, "q8": 8, "q4": 4, "f32": 32}


def kv_page_bytes(spec: ModelSpec, kv: str) -> int:
    """The integer types add a float scale to each key and each value of each head."""
    vector = spec.head_dim * KV_BITS[kv] // 8 + 4 * (KV_BITS[kv] <= 8)
    return 2 * vector * spec.kv_heads * spec.layers * PAGE_SLOTS


@dataclass(slots=True)
class Batch:
    """Steps merged into one pass. The fields are those of `Step`, with one entry for each row."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    visible: list[int] = field(default_factory=list)
    sequences: list[int] = field(default_factory=list)
    """Indexes into `tables`."""
    tables: list[list[int]] = field(default_factory=list)
    """Slot s of a sequence lies in page table[s // 32]."""
    substitutes: list[tuple[int, int, int]] = field(default_factory=list)
    queries: list[Query] = field(default_factory=list)
    sparse: set[int] = field(default_factory=set)
    """The sequences whose steps are marked so."""

    def reach(self) -> dict[int, int]:
        """For each sequence with rows: the pass reads and writes only its slots below this."""
        reach: dict[int, int] = {}
        for sequence, visible, slot in zip(self.sequences, self.visible, self.slots, strict=True):
            reach[sequence] = max(reach.get(sequence, 0), visible, slot + 1)
        for row, *slots in self.substitutes:
            reach[self.sequences[row]] = max(reach[self.sequences[row]], max(slots) + 1)
        return reach


class Backend(Protocol):
    graph: Graph
    device: str
    kernel: str
    pages: int
    row_buckets: tuple[int, ...]
    """A pass is padded to the next of these. Empty where any number of rows will do."""

    def run(self, batch: Batch) -> list[Answer]:
        """One pass. Running the same batch again does no harm."""

    def copy_page(self, source: int, target: int) -> None: ...

    def copy_slot(self, source: int, target: int) -> None:
        """Slots are numbered across the whole store: page * 32 + offset."""

    def multiplier(self, matrix: Tensor) -> Callable[[Floats], Floats]:
        """Multiplies one row by a matrix that is no part of the graph, as a draft head's is."""

    def op_seconds(self) -> list[float]:
        """How long each of the graph's ops took in the latest pass."""
