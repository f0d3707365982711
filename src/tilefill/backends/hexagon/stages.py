"""Cuts a graph's ops into stages, each of which is one NPU graph.

The cuts lie inside attention, after the keys and values are made and before they are read. The host stores them in
between, so a pass of any size can go through a stage a bucket at a time.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilefill.backends.hexagon.weights import converted_bytes
from tilefill.errors import UnsupportedModel
from tilefill.graph.ops import Attention, Gated, Graph, Project
from tilefill.graph.residency import uses_of
from tilefill.graph.spec import ModelSpec
from tilefill.tiles.layout import Tensor

_TYPICAL_CONTEXT = 128


class Stage(NamedTuple):
    number: int
    attends: Attention | None
    """It begins by attending to this op's stored keys and values."""
    body: tuple[Project | Gated, ...]
    prepares: Attention | None
    """It ends by making this op's queries, keys and values."""

    @property
    def tensors(self) -> list[str]:
        names = [self.prepares.query_norm, self.prepares.key_norm] if self.prepares else []
        for op in self.body:
            names += [op.norm, *op.matrices, *(op.biases if isinstance(op, Project) else ())]
        return [name for name in names if name]

    def weight_bytes(self, tensors: Mapping[str, Tensor]) -> int:
        return sum(converted_bytes(tensors[name]) for name in self.tensors)


def require_dense(spec: ModelSpec) -> None:
    if spec.experts:
        raise UnsupportedModel(f"{spec.family} is a mixture of experts, which the Hexagon NPU cannot run; use the CPU")


def stages_of(graph: Graph) -> list[Stage]:
    require_dense(graph.spec)
    stages: list[Stage] = []
    body: list[Project | Gated] = []
    attends = None
    for op in graph.ops:
        if isinstance(op, Attention):
            stages.append(Stage(len(stages), attends, tuple(body), op))
            attends, body = op, []
        elif isinstance(op, Project | Gated):
            body.append(op)
    return [*stages, Stage(len(stages), attends, tuple(body), None)]


def time_shares(graph: Graph, stages: Sequence[Stage]) -> NDArray[np.float64]:
    """[stage, op]. Only whole stages can be timed, so their ops share the time by their multiply-adds."""
    work, uses = np.zeros((len(stages), len(graph.ops))), uses_of(graph)
    for stage in stages:
        if stage.attends:
            work[stage.number, graph.ops.index(stage.attends)] = 2 * _TYPICAL_CONTEXT * graph.buffer_widths["attended"]
        for op in map(graph.ops.index, stage.body):
            work[stage.number, op] = uses[op].seconds
    shares: NDArray[np.float64] = work / work.sum(axis=1, keepdims=True)
    return shares
