"""LP-Spec beside its two baselines."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilefill.hardware.pim import runs
from tilefill.hardware.pim.allocation import Allocation, DynamicAllocation
from tilefill.hardware.pim.profile import Profile
from tilefill.hardware.pim.rounds import Round
from tilefill.hardware.pim.system import KINDS, System
from tilefill.hardware.pim.timing import sustained_rates
from tilefill.hardware.pim.workload import Workload

ALLOCATIONS = {"static": Allocation, "dynamic": DynamicAllocation}


class Comparison:
    def __init__(self, profile: Profile, workload: Workload, bus_pj_per_bit: float | None = None) -> None:
        energy = replace(profile.energy, bus_pj_per_bit=bus_pj_per_bit or profile.energy.bus_pj_per_bit)
        self.systems = {kind: System(kind, replace(profile, energy=energy), workload) for kind in KINDS}

    def steady(self, rows: int, accepted: float) -> dict[str, Any]:
        return self._side_by_side(rows, lambda system: runs.steady(system, rows, accepted))

    def replay(
        self, requests: Sequence[Sequence[Round]], rows: int, pruning: runs.Pruning, allocation: str
    ) -> dict[str, Any]:
        """The split starts as the one for `rows`."""
        unit = ALLOCATIONS[allocation]
        return self._side_by_side(rows, lambda system: runs.replay(system, requests, rows, pruning, unit(system, rows)))

    def _side_by_side(self, rows: int, run: Callable[[System], dict[str, Any]]) -> dict[str, Any]:
        figures: dict[str, Any] = {kind: run(system) for kind, system in self.systems.items()}
        base, own, system = figures["npu"], figures["lp_spec"], self.systems["lp_spec"]
        speed, energy = (own[key] / base[key] for key in ("tokens_per_s", "tokens_per_joule"))
        return figures | {
            "over_npu": {"speed": speed, "energy": energy, "edp": speed * energy},
            "context": system.workload.context,
            "bus_pj_per_bit": system.profile.energy.bus_pj_per_bit,
            "stored_bytes": round(system.workload.stored_bytes),
            "balanced_share": system.balanced_share(rows),
            "capacity_limits_split": system.share(rows) != system.balanced_share(rows),
            "sustained": sustained_rates(system.profile)._asdict(),
        }
