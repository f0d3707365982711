"""What LPDDR5's command timing lets banks stream, as a check on the rates that a profile claims."""

from typing import NamedTuple

from tilefill.hardware.pim.profile import Profile, Timing


class Sustained(NamedTuple):
    """Each is the rate that the timing allows, over the profile's. Refresh is left out."""

    bus: float
    pim: float
    """A unit reads one of its banks while the others change rows."""
    pim_all_banks: float
    """Every bank changes rows at once, while the units wait."""


def sustained_rates(profile: Profile) -> Sustained:
    timing, pim, module = profile.timing, profile.pim, profile.module
    burst_rate = timing.burst_bytes / (timing.clock_ns * 1e-9)
    in_a_group = _cycles_a_burst(timing, pim.banks_per_die / timing.bank_groups, timing.rp)
    bus = module.dies_per_rank * burst_rate / max(timing.ccd_short, in_a_group / timing.bank_groups)
    in_turn = _cycles_a_burst(timing, pim.banks_per_die / pim.units_per_die, timing.rp)
    together = _cycles_a_burst(timing, 1, timing.rp_all_banks)
    units = profile.pim_units * burst_rate / profile.pim_bytes_per_s
    return Sustained(bus / module.bus_bytes_per_s, units / in_turn, units / together)


def _cycles_a_burst(timing: Timing, banks: float, precharge: int) -> float:
    """For banks that take turns to send a whole row down one data path."""
    bursts = timing.row_bytes / timing.burst_bytes
    open_for = max(timing.rcd + (bursts - 1) * timing.ccd_long + timing.rtp, timing.ras)
    return max(timing.ccd_long, max(open_for + precharge, timing.rc) / (banks * bursts))
