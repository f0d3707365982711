"""How many masks each of a fixed number of steps commits."""

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np

from tilefill.errors import InvalidOption

_LAST_TIME = 1e-3


def even_shares(total: int, parts: int) -> list[int]:
    """LLaDA's rule: as equal as possible, with the remainder first."""
    share, remainder = divmod(total, parts)
    return [share + (part < remainder) for part in range(parts)]


def timestep_shares(total: int, parts: int) -> list[int]:
    """Dream's rule: time falls evenly from 1, and each step commits its fraction of what is left, rounded down."""
    times = np.linspace(1, _LAST_TIME, parts + 1).astype(np.float32)  # the authors' precision decides the rounding
    shares = []
    for fraction in 1 - times[1:-1] / times[:-2]:
        shares.append(int(np.float32(total) * fraction))
        total -= shares[-1]
    return [*shares, total]


SCHEDULES = {"even": even_shares, "timesteps": timestep_shares}


def quotas_for(blocks: Sequence[int], steps: int | None, schedule: str) -> list[Iterator[int]]:
    """For blocks of these many masks, how many each pass commits. One, if the steps are not fixed."""
    if steps is None:
        return [repeat(1) for _ in blocks]
    if steps < len(blocks):
        raise InvalidOption(
            f"{steps} steps cannot fill {len(blocks)} blocks; raise steps or block, or set max_tokens (-n) lower"
        )
    # Steps beyond this many would commit nothing.
    steps = min(steps, 16 * sum(blocks))
    # A short first or last block takes only its share.
    short = {at: max(1, steps * size // sum(blocks)) for at, size in enumerate(blocks) if size < max(blocks)}
    whole = iter(even_shares(steps - sum(short.values()), len(blocks) - len(short)))
    counts = [short[at] if at in short else max(1, next(whole)) for at in range(len(blocks))]
    return [iter(SCHEDULES[schedule](size, count)) for size, count in zip(blocks, counts, strict=True)]
