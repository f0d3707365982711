"""Floats to codes, scales and minimums, and back."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilefill import _native
from tilefill.tiles.formats import CODE_TABLE, TILE, Format

Floats = NDArray[np.float32]


class Quantized(NamedTuple):
    codes: NDArray[np.uint8]  # [outputs, inputs]
    scales: Floats  # [outputs, inputs / group]
    minimums: Floats  # likewise; zero in formats that have none


def quantize(weights: Floats, format: Format, importance: Floats | None = None) -> Quantized:
    """Round to the grids with the least squared error, each input weighted by its importance."""
    if format.has_table or format.group != TILE:
        raise ValueError(f"{format.name} only holds weights that arrive quantized")
    outputs, inputs = weights.shape
    importance = np.ones(inputs, np.float32) if importance is None else importance
    codes, scales, minimums = _native.search_scales(
        np.ascontiguousarray(weights, np.float32),
        np.ascontiguousarray(importance, np.float32),
        format.bits,
        format.has_minimum,
    )
    return Quantized(codes.reshape(outputs, inputs), scales.reshape(outputs, -1), minimums.reshape(outputs, -1))


def dequantize(quantized: Quantized, format: Format) -> Floats:
    codes = quantized.codes.reshape(len(quantized.codes), -1, format.group)
    steps = np.array(CODE_TABLE, np.float32)[codes] if format.has_table else codes.astype(np.float32) - format.zero
    weights: Floats = steps * quantized.scales[..., None] + quantized.minimums[..., None]
    return weights.reshape(quantized.codes.shape)
