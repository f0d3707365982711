"""Error-compensating rounding, after GPTQ (Frantar et al., 2022).

Inputs are rounded one at a time. The error of each is folded into the weights of those not yet rounded, in the way
that least changes the matrix's output on the calibration data.
"""

import numpy as np

from tilefill.tiles.formats import TILE, Format
from tilefill.tiles.quantize import Floats, Quantized, quantize

_DAMPING = 0.01
# Errors reach inputs beyond this many in one matrix product, not one by one.
_BATCH = 128


class Compensator:
    def __init__(self, gram: Floats) -> None:
        """`gram` is X'X for the calibration inputs X."""
        energy = np.diag(gram)
        damping = _DAMPING * float(energy.mean()) + 1e-12
        self._importance = (energy + damping) / (energy.mean() + damping)
        # The strongest inputs go first, while the most weights remain to absorb their error.
        self._order = np.argsort(-energy, kind="stable")
        damped = gram[np.ix_(self._order, self._order)].astype(np.float64)
        damped[np.diag_indices_from(damped)] += damping
        # With damped = U D U' for a unit upper triangle U, input j should absorb U[i, j] of each earlier error i.
        upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
        self._feedback = (upper / np.diag(upper)).astype(np.float32)

    def quantize(self, weights: Floats, format: Format) -> Quantized:
        _, scales, minimums = quantize(weights, format, self._importance)
        inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
        scale, inverse, minimum = (np.ascontiguousarray(part.T) for part in (scales, inverses, minimums))
        original = np.ascontiguousarray(weights.T[self._order])
        errors, codes = np.empty_like(original), np.empty(original.shape, np.uint8)
        for start in range(0, len(original), _BATCH):
            batch = slice(start, start + _BATCH)
            targets = original[batch] + self._feedback[:start, batch].T @ errors[:start]
            for at, target in enumerate(targets, start):
                target += self._feedback[start:at, at] @ errors[start:at]
                group = self._order[at] // TILE
                steps = np.rint((target - minimum[group]) * inverse[group]).clip(-format.zero, format.zero - 1)
                codes[self._order[at]] = steps + format.zero
                errors[at] = original[at] - (steps * scale[group] + minimum[group])
        return Quantized(np.ascontiguousarray(codes.T), scales, minimums)
