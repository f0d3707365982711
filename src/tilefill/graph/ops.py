"""The fused ops, and the lowering of a ModelSpec to a flat list of them. `backends/reference.py` defines each op.

Ops name their weights and the buffers that they read and write. A buffer holds one vector for each row of a pass.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilefill.graph.spec import ModelSpec


class Embed(NamedTuple):
    table: str
    output: str


class Project(NamedTuple):
    """output (+)= norm(input) times the matrices, side by side, plus the biases."""

    input: str
    norm: str | None
    matrices: tuple[str, ...]
    biases: tuple[str, ...]
    output: str
    accumulate: bool = False


class Attention(NamedTuple):
    """The input holds queries, keys and values side by side. Applies RoPE, stores keys and values, then attends."""

    input: str
    layer: int
    query_norm: str | None
    key_norm: str | None
    window: int
    output: str


class Gated(NamedTuple):
    """output = silu(x gate) * (x up), where x = norm(input)."""

    input: str
    norm: str
    matrices: tuple[str, str]
    output: str


class KeepQueried(NamedTuple):
    """Drops the rows without a query from these buffers."""

    buffers: tuple[str, ...]


class Head(NamedTuple):
    """Answers each query from norm(input) times the matrix."""

    input: str
    norm: str
    matrices: tuple[str]


Op = Embed | Project | Attention | Gated | KeepQueried | Head


@dataclass(frozen=True)
class Graph:
    spec: ModelSpec
    buffer_widths: dict[str, int]
    ops: tuple[Op, ...]


def lower(spec: ModelSpec) -> Graph:
    ops: list[Op] = [Embed("embed", "residual")]
    for layer in range(spec.layers):
        ops += _layer(spec, layer)
    ops.append(Head("residual", "norm", ("embed" if spec.tied_head else "head",)))
    widths = {
        "residual": spec.width,
        "qkv": (spec.heads + 2 * spec.kv_heads) * spec.head_dim,
        "attended": spec.heads * spec.head_dim,
        "hidden": spec.ffn_width,
    }
    return Graph(spec, widths, tuple(ops))


def _layer(spec: ModelSpec, layer: int) -> list[Op]:
    at = f"layers.{layer}."
    biases = (at + "q_bias", at + "k_bias", at + "v_bias") if spec.qkv_bias else ()
    query_norm, key_norm = (at + "q_norm", at + "k_norm") if spec.qk_norm else (None, None)
    return [
        Project("residual", at + "attn_norm", (at + "q", at + "k", at + "v"), biases, "qkv"),
        Attention("qkv", layer, query_norm, key_norm, spec.windows[layer] if spec.windows else 0, "attended"),
        *([KeepQueried(("residual", "attended"))] if layer == spec.layers - 1 else []),
        Project("attended", None, (at + "o",), (), "residual", accumulate=True),
        Gated("residual", at + "ffn_norm", (at + "gate", at + "up"), "hidden"),
        Project("hidden", None, (at + "down",), (), "residual", accumulate=True),
    ]
