"""The names that runtimes give to weight formats, as the engine's format of that width."""

import re

from tilefill.errors import InvalidOption, UnsupportedModel

_SPELLINGS = {
    "q4": ("int4", "4bit", "q4_0", "spinquant", "qlora", "w4a16", "w4a8", "q4_1", "q4_k", "q4_k_s", "q4_k_m"),
    "q8": ("int8", "8bit", "q8_0", "w8a16", "w8a8"),
    "f16": ("fp16", "bf16", "float16", "bfloat16"),
    "f32": ("fp32", "float32"),
}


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
