"""How wide a window pays: expected tokens against what the cost table says its rows take."""

from collections import deque
from collections.abc import Iterator

from tilefill.cost import CostTable
from tilefill.decoding.diffusion.layout import Layout

_REMEMBERED_PASSES = 4
_FADING = 0.7
_PRIOR_HITS, _PRIOR_MISSES = 2.5, 0.5
"""Half the weight of one pass that filled six masks."""
_STEADY_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64)


def _expected(persistence: float, masks: int) -> float:
    return (1 - persistence**masks) / (1 - persistence)


class Width:
    """Models the window's nth mask as filled with probability persistence^n, fitted to this request's last passes."""

    def __init__(self, cost: CostTable) -> None:
        self._cost = cost
        self._seen: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_PASSES)

    def record(self, masks: int, filled: int) -> None:
        self._seen.append((masks, filled))

    def seconds(self, layout: Layout, spare_rows: int = 0) -> float:
        return self._cost.seconds(layout.size + spare_rows, layout.length, len(layout.asks))

    def best(self, widening: Iterator[Layout]) -> Layout:
        """Choose among ever wider windows.

        Rows that are due anyway must not make a wide window look cheap. So time is valued at the best rate that
        passes can keep up, and the window is the one that gains most over that.
        """
        persistence, best = self._persistence(), next(widening)
        steady = ((width, _expected(persistence, width)) for width in _STEADY_WIDTHS)
        rate = max(gain / self._cost.seconds(width + int(gain) - 1, best.length, width) for width, gain in steady)
        best_profit = _expected(persistence, len(best.masks)) - rate * self.seconds(best)
        for layout in widening:
            price = rate * self.seconds(layout)
            if (profit := _expected(persistence, len(layout.masks)) - price) >= best_profit:
                best, best_profit = layout, profit
            elif 1 / (1 - persistence) - price < best_profit:
                break  # even endless masks would not pay for these rows
        return best

    def _persistence(self) -> float:
        """The likeliest value. A pass that filled its whole window has no miss: it might have gone further."""
        hits, misses = _PRIOR_HITS, _PRIOR_MISSES
        for age, (masks, filled) in enumerate(reversed(self._seen)):
            hits += _FADING**age * max(0, filled - 1)
            misses += _FADING**age * (filled < masks)
        return hits / (hits + misses)
