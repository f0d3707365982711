"""The bytes that the compiler expects a graph to move, from its report."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tilefill.errors import DeviceUnavailable, missing_extra


class Traffic(NamedTuple):
    """VTCM is the NPU's on-chip memory."""

    dram_read: int
    dram_write: int
    vtcm_read: int
    vtcm_write: int


def total(parts: Iterable[Traffic]) -> Traffic:
    return Traffic(*map(sum, zip(*parts, strict=True)))


def read_traffic(folder: Path) -> Traffic:
    """The report is Python source of no documented form, so it is searched and never run."""
    report = b"".join(path.read_bytes() for path in folder.glob("*_schematic.bin"))
    table = report.partition(b"bandwidth_information")[2]
    counts = [re.findall(rb'"%b": (\d+)' % field.encode(), table) for field in Traffic._fields]
    if not all(counts):
        raise missing_extra("hexagon", "this version of the compiler reports no traffic", DeviceUnavailable)
    return Traffic(*(sum(map(int, each)) for each in counts))
