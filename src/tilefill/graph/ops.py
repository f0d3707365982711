"""The fused ops, and the lowering of a ModelSpec to a flat list of them. `backends/reference.py` defines each op.

Ops name their weights and the buffers that they read and write. A buffer holds one vector for each row of a pass.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilefill.graph.spec import Experts, ModelSpec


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
    rotates: bool
    output: str


class Gated(NamedTuple):
    """output = silu(x gate) * (x up), where x = norm(input)."""

    input: str
    norm: str
    matrices: tuple[str, str]
    output: str


class Mixture(NamedTuple):
    """buffer += the weighted networks of the experts that the router chooses for each row of norm(buffer)."""

    buffer: str
    norm: str
    bias: str | None
    matrices: tuple[str, str, str, str]
    """The router, and the experts' stacked gate, up and down."""


class KeepQueried(NamedTuple):
    """Drops the rows without a query from these buffers."""

    buffers: tuple[str, ...]


class Head(NamedTuple):
    """Answers each query from norm(input) times the matrix."""

    input: str
    norm: str
    matrices: tuple[str]


Op = Embed | Project | Attention | Gated | Mixture | KeepQueried | Head


def buffers_used(op: Op) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that it reads, and those that it writes."""
    match op:
        case Embed():
            return (), (op.output,)
        case Project(accumulate=True):
            return (op.input, op.output), (op.output,)
        case Project() | Attention() | Gated():
            return (op.input,), (op.output,)
        case Mixture():
            return (op.buffer,), (op.buffer,)
        case KeepQueried():
            return op.buffers, op.buffers
        case Head():
            return (op.input,), ()


def matrices_used(op: Op) -> tuple[str, ...]:
    """Those that it multiplies by."""
    return op.matrices if isinstance(op, Project | Gated | Mixture | Head) else ()


@dataclass(frozen=True)
class Graph:
    spec: ModelSpec
    buffer_widths: dict[str, int]
    ops: tuple[Op, ...]


def lower(spec: ModelSpec) -> Graph:
    ops: list[Op] = [Embed("embed", "residual")]
    for layer in range(spec.layers):
        ops += _layer(spec, layer)
    ops.append(Head("residual", "norm", (spec.head_tensor,)))
    widths = {
        "residual": spec.width,
        "qkv": (spec.heads + 2 * spec.kv_heads) * spec.head_dim,
        "attended": spec.heads * spec.head_dim,
    }
    if not spec.experts_in(0):
        widths["hidden"] = spec.ffn_width
    if spec.experts and spec.experts.shared_width:
        widths["shared_hidden"] = spec.experts.shared_width
    return Graph(spec, widths, tuple(ops))


def _layer(spec: ModelSpec, layer: int) -> list[Op]:
    at = f"layers.{layer}."
    biases = (at + "q_bias", at + "k_bias", at + "v_bias") if spec.qkv_bias else ()
    query_norm, key_norm = (at + "q_norm", at + "k_norm") if spec.qk_norm else (None, None)
    window = spec.windows[layer] if spec.windows else 0
    return [
        Project("residual", at + "attn_norm", (at + "q", at + "k", at + "v"), biases, "qkv"),
        Attention("qkv", layer, query_norm, key_norm, window, layer not in spec.unrotated_layers, "attended"),
        *([KeepQueried(("residual", "attended"))] if layer == spec.layers - 1 else []),
        Project("attended", None, (at + "o",), (), "residual", accumulate=True),
        *_feed_forward(at, spec.experts_in(layer)),
    ]


def _feed_forward(at: str, experts: Experts | None) -> list[Op]:
    kind, norm = "shared_" if experts else "", at + "ffn_norm"
    inward = Gated("residual", norm, (f"{at}{kind}gate", f"{at}{kind}up"), f"{kind}hidden")
    outward = Project(inward.output, None, (f"{at}{kind}down",), (), "residual", accumulate=True)
    if experts is None:
        return [inward, outward]
    matrices = (at + "router", at + "expert_gate", at + "expert_up", at + "expert_down")
    mixture = Mixture("residual", norm, at + "router_bias" if experts.biased else None, matrices)
    # The shared expert reads the residual before the mixture adds to it.
    return [inward, mixture, outward] if experts.shared_width else [mixture]
