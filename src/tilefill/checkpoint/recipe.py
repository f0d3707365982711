"""Which tile format each tensor gets."""

from tilefill.graph.spec import ModelSpec
from tilefill.tiles.formats import FORMATS, Format

QUANTS = ("q4", "q8", "f16", "f32")
REVISION = 1
"""Raise this when the same checkpoint would pack to other bytes, so that cached copies are rebuilt."""


def resolve_quant(quant: str, spec: ModelSpec) -> str:
    """Small models lose too much at 4 bits, and gain little."""
    return ("q8" if spec.parameters < 10**9 else "q4") if quant == "auto" else quant


def formats_for(spec: ModelSpec, quant: str) -> dict[str, Format]:
    head = "embed" if spec.tied_head else "head"
    formats = {name: "f32" if len(shape) == 1 else quant for name, shape in spec.tensor_shapes().items()}
    if quant == "q4":
        formats[head] = "q6"
    return {name: FORMATS[format] for name, format in formats.items()}


def packed_size(spec: ModelSpec, quant: str) -> int:
    shapes = spec.tensor_shapes()
    return sum(format.packed_bytes(shapes[name]) for name, format in formats_for(spec, quant).items())
