"""Muon (Jordan et al., 2024) on low-rank factors: every rank takes a step of the same size, at right angles.

A few of a trained model's dimensions have huge gradients, so each is first scaled by its running size, as in Adam.
"""

from collections.abc import Sequence
from concurrent.futures import Executor

import torch
from torch import Tensor

from tilefill.adapt.diffusion.network import Network

_MOMENTUM, _MEMORY = 0.9, 0.98
_START = 1.3
_FIRST_RATE, _LATER_RATE, _SETTLING_STEPS = 2.3e-3, 1e-3, 60
"""A step in one factor counts for more as the other grows, so the rate falls early on."""


class Optimizer:
    def __init__(self, network: Network) -> None:
        self._factors = network.factors
        # Families' weights differ tenfold in size. Each factor's unit is the root of its matrices'.
        units = [float(layer.weight.float().square().mean()) ** 0.25 for layer in network.layers.values()]
        for layer, unit in zip(network.layers.values(), units, strict=True):
            layer.down.data.normal_(0, _START * unit / layer.down.shape[1] ** 0.5)
        self._units = [unit for unit in units for _ in range(2)]
        self._momenta = [torch.zeros_like(factor) for factor in self._factors]
        self._energies = [torch.zeros_like(factor.data[0]) for factor in self._factors]

    def step(self, gradients: Sequence[Tensor], steps: int, share: float, threads: Executor) -> None:
        """`steps` have been taken, and this one goes at `share` of the full rate."""
        rate = share * max(_LATER_RATE, _FIRST_RATE / (1 + steps / _SETTLING_STEPS) ** 0.5)
        # Every batch counts alike, so a spike cannot steer the next dozen steps.
        size = float(torch.stack([gradient.norm() for gradient in gradients]).norm()) + 1e-20

        def move(factor: Tensor, gradient: Tensor, momentum: Tensor, energy: Tensor, unit: float) -> None:
            momentum.lerp_(gradient.div_(size), 1 - _MOMENTUM)
            energy.lerp_(gradient.square().mean(0), 1 - _MEMORY)
            damping = (energy + 1e-3 * energy.mean() + 1e-30) ** -0.25
            change = _orthonormal(momentum * damping).mul_(damping)
            factor.data.addcmul_(change, 1 / (change.norm() + 1e-20), value=-rate * unit * change.numel() ** 0.5)

        list(threads.map(move, self._factors, gradients, self._momenta, self._energies, self._units))

    def state(self) -> list[Tensor]:
        return [tensor.data for tensor in (*self._factors, *self._momenta, *self._energies)]

    def restore(self, state: Sequence[Tensor]) -> None:
        for tensor, saved in zip(self.state(), state, strict=True):
            tensor.copy_(saved)


def _orthonormal(rows: Tensor) -> Tensor:
    """The nearest rows of unit length at right angles. Directions with next to no gradient stay short."""
    energies, axes = torch.linalg.eigh((rows @ rows.T).cpu())  # Apple's GPUs lack it, and the matrix is tiny
    floor = 1e-4 * energies.sum() + 1e-30
    result: Tensor = ((axes * (energies.clamp(0) + floor).rsqrt()) @ axes.T).to(rows.device) @ rows
    return result
