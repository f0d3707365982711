"""The keys of a PIM profile. profiles/lp-spec.toml gives each one's source."""

from dataclasses import dataclass

from tilefill.hardware.profiles import MayBeZero, Share, load_profile


@dataclass(frozen=True)
class Npu:
    matrix_ops_per_s: float
    vector_ops_per_s: float


@dataclass(frozen=True)
class Module:
    pim_ranks: int
    dram_ranks: int
    dies_per_rank: int
    rank_bytes: int
    bus_bytes_per_s: float
    activation_bytes: float


@dataclass(frozen=True)
class Pim:
    banks_per_die: int
    units_per_die: int
    alus_per_unit: int
    lanes_per_alu: int
    clock_hz: float

    def __post_init__(self) -> None:
        if self.banks_per_die % self.units_per_die:
            raise ValueError("pim.units_per_die does not divide pim.banks_per_die; give each unit whole banks")


@dataclass(frozen=True)
class Energy:
    bus_pj_per_bit: float
    in_memory_share: Share
    pj_per_operation: MayBeZero
    background_watts: MayBeZero


@dataclass(frozen=True)
class Timing:
    clock_ns: float
    rcd: int
    rp: int
    rp_all_banks: int
    ras: int
    rc: int
    rtp: int
    ccd_short: int
    ccd_long: int
    bank_groups: int
    burst_bytes: int
    row_bytes: int


@dataclass(frozen=True)
class Profile:
    npu: Npu
    module: Module
    pim: Pim
    energy: Energy
    timing: Timing

    @property
    def pim_units(self) -> int:
        return self.module.pim_ranks * self.module.dies_per_rank * self.pim.units_per_die

    @property
    def pim_bytes_per_s(self) -> float:
        """A unit reads a byte for each lane in each cycle, and all its ALUs share them."""
        return self.pim_units * self.pim.lanes_per_alu * self.pim.clock_hz


def read_profile(name: str) -> Profile:
    return load_profile(Profile, "pim", name)
