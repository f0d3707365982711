"""One sampling step on d-PLENA and on the base NPU: load the memories, run the program, read the results."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tilefill.hardware.sampler.assembler import assemble
from tilefill.hardware.sampler.codegen import base_program, sampling_program
from tilefill.hardware.sampler.isa import Program
from tilefill.hardware.sampler.layout import KEYS, Layout
from tilefill.hardware.sampler.machine import Machine, top_k_mask
from tilefill.hardware.sampler.numbers import Mxfp8, bf16_bits, bf16_from_bits
from tilefill.hardware.sampler.profile import MAX_SRAM_BYTES, Profile
from tilefill.tiles.quantize import Floats

_FIRST_KEY = 0x80 + KEYS
"""As BF16 bits. The keys fall from 2**-62, so a logit must lie that near the maximum to be mistaken for it."""


@dataclass(frozen=True)
class Workload:
    logits: Floats
    """[B, L, V]"""
    tokens: NDArray[np.int32]
    masked: NDArray[np.bool_]
    transfer: int
    """How many of a sequence's masked positions take their token."""

    @classmethod
    def all_masked(cls, logits: Floats, transfer: int) -> Self:
        return cls(logits, np.zeros(logits.shape[:2], np.int32), np.ones(logits.shape[:2], np.bool_), transfer)

    @classmethod
    def random(cls, layout: Layout, transfer: int) -> Self:
        """Cycles do not depend on the values, so the rows overlap, which saves memory."""
        stride = min(layout.vocab, 251)
        pool = 3 * np.random.default_rng(0).standard_normal(layout.vocab + stride * layout.positions, np.float32)
        rows = sliding_window_view(pool, layout.vocab)[::stride][: layout.positions]
        return cls.all_masked(rows.reshape(layout.batch, layout.block, layout.vocab), transfer)


class Outcome(NamedTuple):
    """The arrays are [B, L]."""

    machine: Machine
    candidates: NDArray[np.int32]
    confidence: Floats
    transferred: NDArray[np.bool_]
    tokens: NDArray[np.int32]


def sample(
    profile: Profile, layout: Layout, workload: Workload, program: Program | None = None
) -> tuple[Outcome, Outcome]:
    """On d-PLENA, with `program` in place of the generated one, and on the base NPU."""
    program = program or assemble(sampling_program(layout, workload.transfer))
    hbm = Mxfp8.encode(workload.logits, layout.pitch, layout.mx_block)
    return _on_d_plena(profile, layout, workload, hbm, program), _on_base(profile, layout, workload, hbm)


def confidence_error(outcome: Outcome, layout: Layout) -> float:
    """The furthest that a confidence lies from the exact softmax of the same MXFP8 logits. NaN counts as 1."""
    logits, exact = np.empty(layout.vocab, np.float32), np.empty(layout.positions)
    for position in range(layout.positions):
        outcome.machine.hbm.decode(position * layout.pitch, logits)
        exact[position] = 1 / np.exp(logits - logits.max()).sum(dtype=np.float64)
    return float(np.fmin(np.abs(outcome.confidence.ravel() - exact), 1).max())


def _on_d_plena(profile: Profile, layout: Layout, workload: Workload, hbm: Mxfp8, program: Program) -> Outcome:
    machine, shape = Machine(profile, layout.vlen, hbm), workload.masked.shape
    masked, transferred, confidence = machine.vector.span(0, layout.buffer).reshape(3, *shape)
    tokens, candidates = machine.integer.span(0, 2 * layout.positions).reshape(2, *shape)
    masked[:], tokens[:] = workload.masked, workload.tokens
    machine.run(program)
    return Outcome(machine, candidates, confidence, transferred != 0, tokens)


def _on_base(profile: Profile, layout: Layout, workload: Workload, hbm: Mxfp8) -> Outcome:
    """It is only a yardstick, so it has whatever SRAM it needs."""
    piece, pieces = layout.keyed_vectors * layout.vlen, -(-layout.vectors // layout.keyed_vectors)
    needed = 2 * (layout.marks + layout.positions * pieces)
    roomy = replace(profile.sram, vector_bytes=min(needed, 2 * MAX_SRAM_BYTES), fp_bytes=2 * layout.block)
    machine, shape = Machine(replace(profile, sram=roomy), layout.vlen, hbm), workload.masked.shape
    machine.vector.span(layout.keys, piece)[:] = bf16_from_bits(_FIRST_KEY - np.arange(piece))
    machine.run(assemble(base_program(layout)))

    # The host's part.
    confidence = machine.vector.span(layout.confidence, layout.positions).reshape(shape)
    marks = machine.vector.span(layout.marks, layout.positions * pieces).reshape(-1, pieces)
    first = np.argmax(marks > 0, axis=1)
    best = first * piece + _FIRST_KEY - bf16_bits(marks[np.arange(len(marks)), first])
    candidates = np.where(workload.masked, best.reshape(shape), workload.tokens).astype(np.int32)
    sequences = zip(confidence, workload.masked, strict=True)
    transferred = np.array([top_k_mask(*sequence, workload.transfer) for sequence in sequences])
    return Outcome(machine, candidates, confidence, transferred, np.where(transferred, candidates, workload.tokens))
