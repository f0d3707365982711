"""RoPE frequencies from a config, with any scaling folded in."""

import math

import numpy as np
from numpy.typing import NDArray

from tilefill.families.config import MAX_POSITIONS, Config

_DEFAULT_THETA = 10000.0
_FACTOR_RANGE = {"least": 1e-3, "most": 1e6}


def rope_frequencies(config: Config, head_dim: int, max_context: int) -> tuple[float, ...]:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for key, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.unsupported(key, "use a model whose layers share one RoPE")
    type_key = "rope_type" if rope.has("rope_type") else "type"
    rope.require(**{type_key: ("default", "linear", "llama3")}, partial_rotary_factor=(1,), mrope_section=())
    config.require(partial_rotary_factor=(1,), rope_interleaved=(False,), use_mrope=(False,))

    theta = (rope if rope.has("rope_theta") else config).number("rope_theta", _DEFAULT_THETA, least=1)
    # Rounded where transformers rounds, since the error in an angle grows with the position.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies = (1 / periods).astype(np.float64)
    if rope.get(type_key) == "linear":
        frequencies /= rope.number("factor", **_FACTOR_RANGE)
    elif rope.get(type_key) == "llama3":
        frequencies *= _llama3_scales(rope, frequencies, max_context)
    return tuple(frequencies.astype(np.float32).tolist())


def _llama3_scales(rope: Config, frequencies: NDArray[np.float64], max_context: int) -> NDArray[np.float64]:
    """Pairs that turn few times over the original context slow by `factor`; those that turn often keep their rate."""
    few, many = rope.number("low_freq_factor", **_FACTOR_RANGE), rope.number("high_freq_factor", **_FACTOR_RANGE)
    if many < few:
        raise rope.invalid("high_freq_factor", "at least low_freq_factor")
    turns = frequencies * rope.integer("original_max_position_embeddings", max_context, most=MAX_POSITIONS) / math.tau
    return np.asarray(np.interp(turns, (few, many), (1 / rope.number("factor", **_FACTOR_RANGE), 1)), np.float64)
