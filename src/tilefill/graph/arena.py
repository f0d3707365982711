"""Short-lived tensors share one arena: two may have the same addresses if they are never alive together."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilefill.graph.ops import Graph, buffers_used


class Lifetime(NamedTuple):
    size: int
    alive: frozenset[int]
    """The ops during which it must keep its contents."""


@dataclass(frozen=True)
class Arena:
    lifetimes: Mapping[str, Lifetime]
    offsets: Mapping[str, int]

    @property
    def size(self) -> int:
        return max(self.offsets[name] + lifetime.size for name, lifetime in self.lifetimes.items())

    @property
    def most_alive(self) -> int:
        """No arena can be smaller."""
        ops = frozenset[int]().union(*(alive for _, alive in self.lifetimes.values()))
        return max(sum(size for size, alive in self.lifetimes.values() if op in alive) for op in ops)


_ORDERS: tuple[Callable[[Lifetime], int], ...] = (
    lambda tensor: -len(tensor.alive),
    lambda tensor: -tensor.size,
    lambda tensor: -tensor.size * len(tensor.alive),
)


def place(lifetimes: Mapping[str, Lifetime]) -> Arena:
    """The smallest of a few greedy layouts."""
    return min((_first_fit(lifetimes, order) for order in _ORDERS), key=lambda arena: arena.size)


def activation_arena(graph: Graph) -> Arena:
    """Sizes are in values for each row of a pass."""
    alive: defaultdict[str, set[int]] = defaultdict(set)
    written: dict[str, int] = {}
    for index, op in enumerate(graph.ops):
        reads, writes = buffers_used(op)
        for name in reads:
            alive[name].update(range(written.get(name, 0), index + 1))
        for name in writes:
            written[name] = index
            alive[name].add(index)
    return place({name: Lifetime(width, frozenset(alive[name])) for name, width in graph.buffer_widths.items()})


def _first_fit(lifetimes: Mapping[str, Lifetime], order: Callable[[Lifetime], int]) -> Arena:
    offsets: dict[str, int] = {}
    for name in sorted(lifetimes, key=lambda name: order(lifetimes[name])):
        size, alive = lifetimes[name]
        offset = 0
        for start, other in sorted((at, other) for other, at in offsets.items() if alive & lifetimes[other].alive):
            if offset + size > start:
                offset = max(offset, start + lifetimes[other].size)
        offsets[name] = offset
    return Arena(lifetimes, offsets)
