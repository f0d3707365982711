"""Chooses where a model runs: finds accelerators, tests them against the CPU, and compares their measured costs."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from tilefill import backends, host
from tilefill.backends.accelerator import Accelerator, Device
from tilefill.backends.base import Backend
from tilefill.backends.cpu import CpuBackend
from tilefill.backends.pair import Pair
from tilefill.backends.self_test import self_test
from tilefill.checkpoint.packed import Packed
from tilefill.cost import CostTable
from tilefill.engine.measure import measure_costs, tile_costs
from tilefill.errors import DeviceUnavailable, TilefillError
from tilefill.loading.measurements import kept_absence, kept_cost, kept_verdict
from tilefill.progress import notice

ACCELERATORS = {"hexagon": "onnxruntime_qnn", "opencl": "pyopencl"}
"""Each is a package of `backends` with a `find`, and an extra that installs this module."""
NEVER_CHOSEN = {"cpu": "it is the CPU, which its own kernels serve better", "emulator": "it is an emulator"}
_PREFILL_ROWS, _TYPICAL_CONTEXT = 128, 128
_WORTHWHILE = 0.9
"""An accelerator must take less than this share of the CPU's time, or noise would decide."""


@dataclass(frozen=True)
class Placement:
    backend: Backend
    cost: Callable[[], CostTable]
    accelerator: Accelerator | None = None
    reasons: list[str] = field(default_factory=list)
    """What was tried, and how it fared."""

    @property
    def time_source(self) -> str:
        return "emulated" if self.accelerator and self.accelerator.kind == "emulator" else "measured"


def find(device: str) -> list[Accelerator]:
    """Best first. Each driver is loaded late and apart, so that one cannot break another."""
    found: list[Accelerator] = import_module(f"tilefill.backends.{device}").find()
    return found


def on_cpu(backend: Backend, packed: Packed, threads: int, conditions: object) -> Placement:
    name = f"{host.cpu_name()}, {backend.kernel}, {threads} threads"
    cost = cache(lambda: kept_cost(packed, (name, conditions), lambda: measure_costs(backend, name)))
    return Placement(backend, cost)


@dataclass(frozen=True)
class Candidate:
    """An accelerator for one model. It starts only if it is chosen, or has yet to be tested or measured."""

    accelerator: Accelerator
    packed: Packed
    cpu: CpuBackend
    context: int
    threads: int

    @cached_property
    def device(self) -> Device:
        return self.accelerator.start(self.packed, self.context, self.cpu.pages, self.threads)

    @cached_property
    def cost(self) -> CostTable:
        name = self.accelerator.name
        if self.accelerator.kind == "emulator":
            return tile_costs(self.device, name, sum(len(tensor.data) for tensor in self.packed.tensors.values()))
        return kept_cost(self.packed, self._conditions, lambda: measure_costs(self.device, name))

    def check(self, retry: str | None = None) -> None:
        kept_verdict(self.packed, self._conditions, lambda: self_test(self.device, self.cpu), retry)

    @property
    def _conditions(self) -> object:
        device = self.accelerator.device
        code = Path(backends.__file__).with_name(device).glob("*.*")
        binaries = (self.packed.path.parent / device).glob("*")  # their names hash what they were compiled from
        files = sorted((path.name, path.stat().st_size) for path in (*code, *binaries))
        return self.accelerator.name, self.accelerator.driver, _switches(device), self.threads, files

    def placed(self, reasons: list[str], cpu_cost: CostTable | None = None) -> Placement:
        """With `cpu_cost`, each pass goes where it is cheaper."""

        def suits_cpu(rows: int) -> bool:
            return cpu_cost is not None and _seconds(self.cost, rows) > _WORTHWHILE * _seconds(cpu_cost, rows)

        # An NPU leaves the CPU idle, and pads a few rows to a whole tile.
        has_sparse_path = bool(self.device.row_buckets) and self.packed.spec.sees_ahead
        shares = cpu_cost is not None and any(map(suits_cpu, range(1, _PREFILL_ROWS + 1)))
        backend: Backend = Pair(self.device, self.cpu, suits_cpu) if shares or has_sparse_path else self.device
        backend.device += "+cpu" * shares
        return Placement(
            backend,
            lambda: self.cost.except_where(suits_cpu, cpu_cost) if shares and cpu_cost else self.cost,
            self.accelerator,
            reasons,
        )


def place_named(candidate: Candidate) -> Placement:
    accelerator = candidate.accelerator
    # A pass on an emulator takes up to a minute, and there is no driver to distrust.
    if accelerator.kind == "emulator":
        notice(f"Running on the {accelerator.name}, whose times say nothing of a device's speed.")
        return candidate.placed([f"{accelerator.name} was asked for by name"])
    try:
        candidate.check()
    except DeviceUnavailable as error:
        raise DeviceUnavailable(f"{accelerator.name} cannot be used: {error}") from error
    return candidate.placed([f"{accelerator.name} was asked for by name, and passed its self-test"])


def place_best(cpu: Placement, candidate_for: Callable[[Accelerator], Candidate]) -> Placement:
    """The accelerator that gains most on the CPU, for the passes at which it gains; else the CPU."""
    reasons: list[str] = []
    best: tuple[float, Candidate] | None = None
    for accelerator in (each for device in ACCELERATORS for each in _real_accelerators(device)):
        try:
            candidate = candidate_for(accelerator)
            candidate.check(retry=f"--device {accelerator.device} tests it again")
            shares = [_seconds(candidate.cost, rows) / _seconds(cpu.cost(), rows) for rows in (_PREFILL_ROWS, 1)]
        except TilefillError as error:
            reasons.append(f"{accelerator.name} is not used: {error}")
            continue
        timing = "takes {:.2f}x the CPU's time for prefill and {:.2f}x for decode".format(*shares)
        gain = min(shares[0], 1) * min(shares[1], 1) if min(shares) < _WORTHWHILE else 1
        reasons.append(f"{accelerator.name} {'passed its self-test, and' if gain < 1 else 'is not used: it'} {timing}")
        if gain < (best[0] if best else 1):
            best = gain, candidate
    if best:
        try:
            return best[1].placed(reasons, cpu.cost())
        except TilefillError as error:
            reasons.append(f"{best[1].accelerator.name} is not used: {error}")
    for reason in reasons:
        notice(f"Running on the CPU. {reason}.")
    return Placement(cpu.backend, cpu.cost, None, reasons)


def _real_accelerators(device: str) -> list[Accelerator]:
    """`tilefill devices` says why there are none."""

    def search() -> list[Accelerator]:
        try:
            return [accelerator for accelerator in find(device) if accelerator.kind not in NEVER_CHOSEN]
        except TilefillError:
            return []

    return kept_absence((device, sys.prefix, _switches(device)), search) if find_spec(ACCELERATORS[device]) else []


def _switches(device: str) -> list[tuple[str, str]]:
    prefixes = f"TILEFILL_{device.upper()}_", "OCL_", "LD_LIBRARY_PATH"
    return sorted(setting for setting in os.environ.items() if setting[0].startswith(prefixes))


def _seconds(cost: CostTable, rows: int) -> float:
    return cost.seconds(rows, _TYPICAL_CONTEXT, queries=1)
