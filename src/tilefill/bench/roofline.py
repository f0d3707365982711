"""What each op had to compute and read, set against what the machine can."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tilefill import _native, host
from tilefill.backends.base import kv_page_bytes
from tilefill.backends.cpu import chosen_kernel
from tilefill.graph.ops import Attention, Gated, Head, KeepQueried, Mixture, Project
from tilefill.loading.runtime import Runtime
from tilefill.step import PAGE_SLOTS

_SWEEP_BYTES, _SWEEPS = 1 << 30, 5


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    int8_ops_per_s: float
    """A multiply-accumulate counts as two."""

    @classmethod
    def measure(cls, threads: int) -> "Limits":
        size = min(_SWEEP_BYTES, host.available_memory() // 4)
        return cls(
            _native.read_bytes_per_second(chosen_kernel(), threads, size, _SWEEPS),
            2 * _native.multiply_adds_per_second(chosen_kernel(), threads),
        )


@dataclass
class OpProfile:
    """One kind of op, summed over the layers, for an average pass. It is M rows by K inputs times K by N outputs."""

    op: str
    m: int = 0
    k: int = 0
    n: int = 0
    seconds: float = 0.0
    operations: float = 0.0
    bytes: float = 0.0

    def bound(self, limits: Limits) -> Literal["compute", "memory"]:
        return "compute" if self.operations / limits.int8_ops_per_s > self.bytes / limits.bytes_per_s else "memory"


def profile_ops(
    runtime: Runtime, op_seconds: NDArray[np.float64], rows: int, steps: int, depth: int
) -> list[OpProfile]:
    """For `steps` steps of `rows` rows with one query each, which took the passes in `op_seconds`."""
    spec, tensors, passes = runtime.spec, runtime.packed.tensors, len(op_seconds)
    context = depth + (rows * steps if spec.diffusion else (rows * steps + 1) / 2)
    pass_rows, active_passes = rows * steps / passes, 1.0
    profiles: defaultdict[str, OpProfile] = defaultdict(lambda: OpProfile(""))
    for op, seconds in zip(runtime.engine.backend.graph.ops, op_seconds.mean(axis=0), strict=True):
        if isinstance(op, KeepQueried):
            pass_rows = active_passes = steps / passes
        if isinstance(op, Project | Gated | Head):
            name = "head" if isinstance(op, Head) else "+".join(matrix.rpartition(".")[2] for matrix in op.matrices)
            k, n = tensors[op.matrices[0]].shape[1], sum(tensors[matrix].shape[0] for matrix in op.matrices)
            products, size = k * n, active_passes * sum(len(tensors[matrix].data) for matrix in op.matrices)
        elif isinstance(op, Mixture) and (experts := spec.experts):
            name, k, n = "experts", spec.width, 3 * experts.chosen * experts.width
            # The share of experts that some row uses, if rows choose them evenly.
            used = 1 - (1 - experts.chosen / experts.count) ** (pass_rows / active_passes)
            products, size = k * n, used * active_passes * sum(len(tensors[matrix].data) for matrix in op.matrices)
        elif isinstance(op, Attention):
            name, k, n = "attention", spec.head_dim, round(min(context, op.window or context))
            products = 2 * spec.heads * k * n
            size = kv_page_bytes(spec, runtime.kv) / spec.layers / PAGE_SLOTS * n
        else:
            continue
        profile = profiles[name]
        profile.op, profile.m, profile.k, profile.n = name, max(profile.m, round(pass_rows), 1), k, n
        profile.seconds += float(seconds)
        profile.operations += 2 * pass_rows * products
        profile.bytes += size
    return list(profiles.values())
