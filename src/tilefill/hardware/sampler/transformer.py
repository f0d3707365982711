"""The rest of a pass: each op of the engine's graph takes its arithmetic or its reading, whichever is longer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilefill.graph.ops import Attention, KeepQueried, Mixture, lower, matrices_used
from tilefill.graph.spec import ModelSpec
from tilefill.hardware.sampler.profile import Profile


class Rows(NamedTuple):
    """One sequence's part of a pass."""

    rows: int
    context: int
    queries: int


def transformer_seconds(profile: Profile, spec: ModelSpec, sequences: Sequence[Rows]) -> float:
    rates, shapes = profile.transformer, spec.tensor_shapes()
    rows, seconds = sum(each.rows for each in sequences), 0.0
    for op in lower(spec).ops:
        if isinstance(op, KeepQueried):
            rows = sum(each.queries for each in sequences)
        sizes = [math.prod(shapes[matrix]) for matrix in matrices_used(op)]
        products, bits = float(rows * sum(sizes)), bool(rows) * sum(sizes) * rates.weight_bits
        if isinstance(op, Mixture) and spec.experts:
            router, experts, share = sizes[0], sum(sizes[1:]), spec.experts.chosen / spec.experts.count
            products = rows * (router + share * experts)
            # Rows are taken to choose their experts evenly.
            bits = (router + (1 - (1 - share) ** rows) * experts) * rates.weight_bits
        elif isinstance(op, Attention):
            seen = [(each.rows, min(each.context, op.window or each.context)) for each in sequences]
            products = 2 * spec.heads * spec.head_dim * sum(count * context for count, context in seen)
            bits = 2 * spec.kv_heads * spec.head_dim * sum(context for _, context in seen) * rates.kv_bits
        seconds += max(2 * products / rates.ops_per_s, bits / 8 / profile.hbm.bytes_per_s)
    return seconds
