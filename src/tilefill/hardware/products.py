"""The graph's ops as matrix products, and the work that each does in a pass. Every hardware model prices these."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tilefill.graph.ops import Attention, Gated, Graph, Head, KeepQueried, Mixture, Project
from tilefill.graph.spec import ModelSpec

VECTOR_OPS = 5
"""Assumed for each value that a norm, rotation, activation, softmax or sampler handles."""


class Rows(NamedTuple):
    """One sequence's part of a pass."""

    visible: Sequence[int]
    """How many positions each row attends to."""
    queries: int


class Bits(NamedTuple):
    """For each stored value, scales included."""

    layer: float
    head: float
    kv: float


class Product(NamedTuple):
    """All that sets its price, so that layers which are alike are priced once."""

    name: str
    kind: Literal["layer", "head", "experts", "scores", "values"]
    inputs: int = 0
    outputs: int = 0
    queried_only: bool = False
    window: int = 0


class Work(NamedTuple):
    """`copies` products of M rows, K inputs and N outputs. Where the copies differ, these are means."""

    copies: float
    m: float
    k: float
    n: float
    bytes: float
    vector_ops: float

    @property
    def ops(self) -> float:
        return 2 * self.copies * self.m * self.k * self.n


def products_of(graph: Graph) -> Iterator[tuple[Product, ...]]:
    """For each op."""
    shapes, experts, queried_only = graph.spec.tensor_shapes(), graph.spec.experts, False

    def product(names: Sequence[str], kind: Literal["layer", "head", "experts"]) -> Product:
        outputs = sum(shapes[name][0] for name in names) // (experts.count if experts and kind == "experts" else 1)
        label = "head" if kind == "head" else "+".join(name.rpartition(".")[2] for name in names)
        return Product(label, kind, shapes[names[0]][1], outputs, queried_only)

    for op in graph.ops:
        queried_only |= isinstance(op, KeepQueried)
        match op:
            case Project() | Gated():
                yield (product(op.matrices, "layer"),)
            case Attention():
                yield Product("scores", "scores", window=op.window), Product("values", "values", window=op.window)
            case Mixture(matrices=(router, gate, up, down)):
                yield product([router], "layer"), product([gate, up], "experts"), product([down], "experts")
            case Head():
                yield (product(op.matrices, "head"),)
            case _:
                yield ()


def work_of(product: Product, parts: Sequence[Rows], spec: ModelSpec, bits: Bits, fixed_context: int = 0) -> list[Work]:
    """Attention covers at least `fixed_context` positions."""
    if product.kind in ("scores", "values"):
        return [_attention(product, part, spec, fixed_context, bits.kv) for part in parts]
    rows = sum(part.queries if product.queried_only else len(part.visible) for part in parts)
    if not rows:
        return []
    copies = 1.0
    if spec.experts and product.kind == "experts":
        # As if each row chose at random. An expert's rows form one band, which reads its weights once.
        copies = spec.experts.count * (1 - (1 - spec.experts.chosen / spec.experts.count) ** rows)
        rows *= spec.experts.chosen
    k, n, each = product.inputs, product.outputs, bits.head if product.kind == "head" else bits.layer
    return [Work(copies, rows / copies, k, n, copies * k * n * each / 8, VECTOR_OPS * rows * (k + n))]


def _attention(product: Product, part: Rows, spec: ModelSpec, fixed_context: int, kv_bits: float) -> Work:
    """The query heads that share a KV head are rows of one product."""
    rows, visible = len(part.visible), np.asarray(part.visible)
    seen = np.minimum(visible, product.window) if product.window else visible
    mean = max(float(seen.mean()), fixed_context)
    span = max(int(visible.max() - (visible - seen).min()), fixed_context)
    read, m = spec.kv_heads * span * spec.head_dim * kv_bits / 8, rows * spec.heads / spec.kv_heads
    if product.kind == "scores":
        return Work(spec.kv_heads, m, spec.head_dim, mean, read, VECTOR_OPS * rows * spec.heads * mean)
    return Work(spec.kv_heads, m, mean, spec.head_dim, read, 0)
