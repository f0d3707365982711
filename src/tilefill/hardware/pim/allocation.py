"""The data allocation unit: which split each pass finds, as the trees change size."""

from tilefill.hardware.pim.system import Placement, System

_MOVES_AT, _SATURATED = 2, 3


class Allocation:
    """The split for `rows`, which stays."""

    def __init__(self, system: System, rows: int) -> None:
        self._system, self._share = system, system.share(rows)

    def planned(self, rows: int) -> Placement:
        """What the pruner may count on for trees of this size."""
        return Placement(self._share)

    def place(self, rows: int) -> Placement:
        """For the next pass."""
        return Placement(self._share)


class DynamicAllocation(Allocation):
    """Each entry of the partition table has a two-bit counter, which a hit raises and a miss clears.

    So only the entry that was hit last has a count to keep.
    """

    def __init__(self, system: System, rows: int) -> None:
        super().__init__(system, rows)
        self._last_hit, self._count = self._share, 0

    def planned(self, rows: int) -> Placement:
        return Placement(self._system.share(rows))

    def place(self, rows: int) -> Placement:
        before, entry = self._share, self._system.share(rows)
        self._count = min(self._count + 1, _SATURATED) if entry == self._last_hit else 1
        self._last_hit = entry
        if self._count >= _MOVES_AT:
            self._share = entry
        # Whichever way columns move, the NPU multiplies them in this pass, since they cross the bus anyway.
        return Placement(min(before, self._share), abs(self._share - before))
