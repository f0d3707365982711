"""How many masks each of a fixed number of steps commits."""

import numpy as np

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
