"""What the graphs are told about a batch's rows: which can run together, where they stand, and what they see."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilefill.backends.accelerator import Halves
from tilefill.backends.base import Batch
from tilefill.graph.spec import ModelSpec
from tilefill.step import pages_for
from tilefill.tiles.formats import LARGEST_HALF


class Part(NamedTuple):
    """Whole sequences whose pages fit the window together."""

    rows: list[int]
    tables: dict[int, list[int]]
    """For each sequence, its pages as far as this pass reaches."""
    pages: dict[int, None]


def parts_of(batch: Batch, most_pages: int) -> Iterator[Part]:
    """A sequence with more pages than that is a part by itself."""
    rows: dict[int, list[int]] = {}
    for row, sequence in enumerate(batch.sequences):
        rows.setdefault(sequence, []).append(row)
    part, reach = Part([], {}, {}), batch.reach()
    for sequence, own in rows.items():
        table = batch.tables[sequence][: pages_for(reach[sequence])]
        if part.rows and len(part.pages.keys() | table) > max(most_pages, len(part.pages)):
            yield part
            part = Part([], {}, {})
        part.rows.extend(own)
        part.tables[sequence] = table
        part.pages.update(dict.fromkeys(table))
    yield part


def mask(batch: Batch, rows: Sequence[int], columns: Mapping[int, NDArray[np.intp]], span: int, context: int) -> Halves:
    """Added to the scores, in the window's backward order. `span` is a sliding window's, or 0."""
    swaps: dict[int, dict[int, int]] = {}
    for row, slot, stand_in in batch.substitutes:
        swaps.setdefault(row, {})[slot] = stand_in
    counts = np.empty((len(rows), context), np.intp)
    for index, row in enumerate(rows):
        seen = own = columns[batch.sequences[row]]
        if row in swaps:
            seen = own.copy()
            seen[list(swaps[row])] = own[list(swaps[row].values())]
        first = max(0, batch.positions[row] - span + 1) if span else 0
        counts[index] = np.bincount(seen[first : batch.visible[row]], minlength=context)
    # A stand-in that is also seen in its own place counts twice.
    biases: Halves = np.array([-LARGEST_HALF, *np.log(np.arange(1, counts.max() + 1))], np.float16)
    return biases[counts[:, ::-1]]


def rotation(spec: ModelSpec, positions: Sequence[int]) -> dict[str, Halves]:
    """x * cos + partners * sin, where the first of a pair has its sine negated and the rest stand still."""
    angles = np.array(positions, np.float32)[:, None] * np.array(spec.rope_frequencies, np.float32)
    signed = np.hstack([-angles, angles, np.zeros((len(angles), spec.head_dim - 2 * angles.shape[1]), np.float32)])
    return {"cos": np.cos(signed).astype(np.float16), "sin": np.sin(signed).astype(np.float16)}


def query_gain(spec: ModelSpec, positions: Sequence[int], rotates: bool) -> Halves:
    """Every factor of the scores. On the queries it keeps the product with the keys within FP16."""
    growth = 1 + spec.query_growth * np.log1p(np.array(positions) // spec.query_growth_period)
    gain: Halves = (growth * (spec.query_scale if rotates else 1) * spec.head_dim**-0.5).astype(np.float16)
    return gain
