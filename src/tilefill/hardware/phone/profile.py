"""The keys of a phone profile, and the names of weight formats."""

import re
import zlib
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from tilefill.errors import InvalidOption, UnsupportedModel
from tilefill.hardware.profiles import MayBeZero, built_in, load_profile

_Size = Annotated[int, 1, 4096]
_SPELLINGS = {
    "q4": ("int4", "4bit", "q4_0", "spinquant", "qlora", "w4a16", "w4a8", "q4_1", "q4_k", "q4_k_s", "q4_k_m"),
    "q8": ("int8", "8bit", "q8_0", "w8a16", "w8a8"),
    "f16": ("fp16", "bf16", "float16", "bfloat16"),
    "f32": ("fp32", "float32"),
}


@dataclass(frozen=True)
class Weights:
    """What a runtime stores and does at one `quant`."""

    name: str
    bits: float
    """For each weight of a layer, scales included."""
    head_bits: float
    kv_bits: float
    relative_speed: float
    calibrated: bool = False


@dataclass(frozen=True)
class PhoneProfile:
    tile_rows: _Size
    tile_columns: _Size
    matrix_ops_per_s: float
    vector_ops_per_s: float
    bytes_per_s: float
    overlaps_reads: bool
    op_overhead_s: MayBeZero
    pass_overhead_s: MayBeZero
    compute_watts: float
    memory_watts: float
    memory_bytes: float
    q4: Weights
    q8: Weights
    f16: Weights
    f32: Weights
    graph_rows: tuple[_Size, ...] = ()
    fixed_context: Annotated[int, 0, 1 << 24] = 0
    address_bytes: MayBeZero = 0
    staging_bytes_per_s: MayBeZero = 0
    plans_staging: bool = True

    def __post_init__(self) -> None:
        if not all(low < high for low, high in pairwise(self.graph_rows)):
            raise ValueError("graph_rows is out of order; list the row counts from the smallest up")
        if self.address_bytes and self.staging_bytes_per_s < 1:
            raise ValueError("address_bytes needs a rate for what does not fit; add staging_bytes_per_s")


def load_phone(name: str) -> tuple[str, PhoneProfile]:
    """With the device's name in cost tables, which changes whenever a file's values do."""
    profile = load_profile(PhoneProfile, "phone", name)
    if name in built_in("phone") and not Path(name).is_file():
        return name, profile
    return f"{Path(name).name} ({zlib.crc32(repr(profile).encode()):08x})", profile


def quant_named(spelling: str) -> str:
    plain = spelling.lower().replace("-", "")
    for quant, others in _SPELLINGS.items():
        if plain == quant or plain in others:
            return quant
    raise InvalidOption(
        f"{spelling!r:.40} is not a weight format; give q4, q8, f16 or f32, or Q4_0, Q8_0, SpinQuant, W4A16 or BF16"
    )


def quant_nearest(own: str) -> str:
    """For a model's own format, which may be any of GGUF's."""
    if not (digits := re.search(r"\d{1,2}", own)):
        raise UnsupportedModel(f"the weight format {own!r:.40} is not known; give --quant")
    bits = int(digits[0])
    return "q4" if bits <= 5 else "q8" if bits <= 8 else "f16" if bits <= 16 else "f32"
