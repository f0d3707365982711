"""Drivers return garbage without an error, and often only at some shapes. So a device is tried on the real model."""

import numpy as np

from tilefill.backends.base import Backend, Batch
from tilefill.errors import DeviceUnavailable
from tilefill.step import Query, pages_for

_PASSES = (32, 4, 1, 1, 1)
"""Rows: prefill, a few, and decoding, which have different kernels. Each pass reads the KV of those before it."""
_TOLERANCE = 0.25
"""Two sound back ends round differently, and differ by a few percent. Unrelated logits differ by more than 1."""


def self_test(device: Backend, trusted: Backend) -> None:
    """Overwrites the first KV pages, so it must run before any request does."""
    tokens, start = np.random.default_rng(0).integers(device.graph.spec.vocab, size=sum(_PASSES)).tolist(), 0
    errors: dict[int, list[float]] = {}
    for rows in _PASSES:
        at = list(range(start, start := start + rows))
        queries = [Query(row, logits=True) for row in range(rows)]
        table = list(range(pages_for(start)))
        batch = Batch(tokens[at[0] : start], at, at, [each + 1 for each in at], [0] * rows, [table], [], queries)
        answers = device.run(batch)
        actual, wanted = (np.array([answer.logits for answer in each]) for each in (answers, trusted.run(batch)))
        if not np.isfinite(wanted).all():
            return  # the model is at fault, and its first request will say so
        if not np.isfinite(actual).all():
            raise _failure(rows, "are not finite")
        if any(answer.logits is not None and answer.logits[answer.token] < answer.logits.max() for answer in answers):
            raise _failure(rows, "do not match the tokens that it chose")
        # A reward model's one or two scores may be near zero, where a ratio means nothing.
        scale = np.maximum(np.linalg.norm(wanted, axis=1), 1)
        errors.setdefault(rows, []).extend(np.linalg.norm(actual - wanted, axis=1) / scale)
    for rows, each in errors.items():
        if (error := np.median(each)) > _TOLERANCE:
            raise _failure(rows, f"differ from the CPU's by {error:.0%}")


def _failure(rows: int, problem: str) -> DeviceUnavailable:
    return DeviceUnavailable(
        f"it failed its self-test: in a pass of {rows} rows its logits {problem}; "
        "update its driver, or see the troubleshooting table in docs/devices.md"
    )
