"""The C++ executor: vector kernels, a thread pool, and one native call a pass."""

import os
from collections.abc import Mapping, Sequence
from typing import assert_never

import numpy as np

from tilefill import _native
from tilefill.backends.base import Batch
from tilefill.backends.readout import answer_from_logits, choose_among, filters_matter
from tilefill.errors import DeviceUnavailable
from tilefill.graph.ops import Attention, Embed, Gated, Graph, Head, KeepQueried, Mixture, Op, Project
from tilefill.step import Answer, Query
from tilefill.tiles.layout import Tensor, unpack
from tilefill.tiles.quantize import Floats


def chosen_kernel() -> str:
    """The fastest kernels that this CPU runs, unless TILEFILL_KERNEL names others."""
    supported = _native.supported_kernels()
    name = os.environ.get("TILEFILL_KERNEL") or supported[0]
    if name not in supported:
        raise DeviceUnavailable(f"this CPU cannot run TILEFILL_KERNEL={name}; unset it or use {', '.join(supported)}")
    return name


class CpuBackend:
    device = "cpu"

    def __init__(
        self,
        graph: Graph,
        tensors: Mapping[str, Tensor],
        kv: str,
        pages: int,
        threads: int,
        share_kv: "CpuBackend | None" = None,
    ) -> None:
        self.graph, self.pages, self.kernel = graph, pages, chosen_kernel()
        spec, widths = graph.spec, list(graph.buffer_widths.values())
        self._tensors = tensors
        self._executor: _native.Executor = _native.Executor(
            self.kernel,
            threads,
            widths,
            kv,
            pages,
            spec.layers,
            spec.kv_heads,
            spec.head_dim,
            share_kv._executor if share_kv else None,
        )
        for op in graph.ops:
            self._add(op)

    def copy_page(self, source: int, target: int) -> None:
        self._executor.copy_page(source, target)

    def copy_slot(self, source: int, target: int) -> None:
        self._executor.copy_slot(source, target)

    def op_seconds(self) -> list[float]:
        return self._executor.op_seconds()

    def run(self, batch: Batch) -> list[Answer]:
        results = self._executor.run(
            batch.tokens,
            batch.positions,
            batch.slots,
            batch.visible,
            batch.sequences,
            batch.tables,
            batch.substitutes,
            [self._native_query(query) for query in batch.queries],
        )
        return [_finish(Answer(*fields), query) for fields, query in zip(results, batch.queries, strict=True)]

    def _native_query(self, query: Query) -> tuple[int, float, int, bool, Sequence[int], int, int, bool]:
        sampling = query.sampling
        top = min(max(query.top, sampling.top_k if filters_matter(sampling) else 0), self.graph.spec.vocab)
        target = -1 if query.target is None else query.target
        logits = query.logits or _needs_logits(query)
        return query.row, sampling.temperature, query.noise_key, sampling.tempered, sampling.banned, top, target, logits

    def _add(self, op: Op) -> None:
        executor, spec, buffer = self._executor, self.graph.spec, list(self.graph.buffer_widths).index
        match op:
            case Embed():
                executor.add_embed(self._matrix(op.table), buffer(op.output))
            case Project():
                norm = self._norm(op.norm) if op.norm else None
                matrices = [self._matrix(name) for name in op.matrices]
                bias = np.hstack([unpack(self._tensors[name]) for name in op.biases]) if op.biases else None
                executor.add_project(buffer(op.input), norm, matrices, bias, buffer(op.output), op.accumulate)
            case Gated():
                gate, up = map(self._matrix, op.matrices)
                executor.add_gated(buffer(op.input), self._norm(op.norm), gate, up, buffer(op.output))
            case Attention():
                query_norm, key_norm = (self._norm(name) if name else None for name in (op.query_norm, op.key_norm))
                frequencies, scale = (spec.rope_frequencies, spec.query_scale) if op.rotates else ((), 1.0)
                rope = frequencies, scale, spec.query_growth, spec.query_growth_period
                source, output = buffer(op.input), buffer(op.output)
                executor.add_attention(source, op.layer, spec.heads, rope, query_norm, key_norm, op.window, output)
            case Mixture():
                self._add_mixture(op, buffer(op.buffer))
            case KeepQueried():
                executor.add_keep_queried([buffer(name) for name in op.buffers])
            case Head():
                executor.add_head(buffer(op.input), self._norm(op.norm), self._matrix(*op.matrices))
            case _:
                assert_never(op)

    def _add_mixture(self, op: Mixture, buffer: int) -> None:
        experts = self.graph.spec.experts
        assert experts
        bias = unpack(self._tensors[op.bias]) if op.bias else np.zeros(experts.count, np.float32)
        choice = experts.chosen, experts.groups, experts.chosen_groups
        routing = (*choice, experts.scoring == "sigmoid", experts.normalized, experts.scale, bias)
        router, gate, up, down = map(self._matrix, op.matrices)
        self._executor.add_mixture(buffer, self._norm(op.norm), router, routing, gate, up, down)

    def _matrix(self, name: str) -> _native.Matrix:
        data, format, (outputs, inputs) = self._tensors[name]
        return _native.Matrix(data, format.name, outputs, inputs)

    def _norm(self, name: str) -> tuple[Floats, float]:
        return unpack(self._tensors[name]), self.graph.spec.norm_eps


def _needs_logits(query: Query) -> bool:
    """A penalty, or a nucleus with no top-k to bound it, takes a scratch row. The native sweep does all the rest."""
    sampling = query.sampling
    return sampling.repetition_penalty != 1 or (sampling.top_k == 0 and filters_matter(sampling))


def _finish(answer: Answer, query: Query) -> Answer:
    if answer.logits is not None and _needs_logits(query):
        return answer_from_logits(answer.logits, query)
    if not filters_matter(query.sampling) or np.isnan(answer.entropy):
        return answer
    top_k = query.sampling.top_k
    tokens, logprobs = np.array(answer.top_tokens[:top_k]), np.array(answer.top_logprobs[:top_k])
    listed = answer._replace(top_tokens=answer.top_tokens[: query.top], top_logprobs=answer.top_logprobs[: query.top])
    return choose_among(tokens, logprobs, query, listed)
