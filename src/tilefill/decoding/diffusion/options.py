"""`Diffusion`, the public choice of preset and overrides."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from tilefill.decoding.checks import number, one_of, whole_number
from tilefill.decoding.diffusion.blockwise import Blockwise, Cache
from tilefill.decoding.request import Decoding, Request
from tilefill.errors import InvalidOption
from tilefill.graph.spec import Order

Preset = Literal["exact", "threshold"]


@dataclass(frozen=True)
class Diffusion:
    """Decode by diffusion. Keywords override the preset; docs/decoders.md describes each."""

    preset: Preset = "threshold"
    _: KW_ONLY
    block: int | None = None
    steps: int | None = None
    threshold: float | None = None
    cache: Cache | None = None
    order: Order | None = None

    def __post_init__(self) -> None:
        one_of("preset", self.preset, get_args(Preset))
        for name in ("block", "steps"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)
        if self.threshold is not None:
            number("threshold", self.threshold, 0, 1)
        if self.cache is not None:
            one_of("cache", self.cache, get_args(Cache))
        if self.order is not None:
            one_of("order", self.order, get_args(Order))
        if self.steps is not None and self.threshold is not None:
            raise InvalidOption("steps fixes the number of passes in place of a threshold; give only one of the two")

    def __call__(self, request: Request) -> Decoding:
        rules = request.rules
        if rules is None:
            raise InvalidOption("this model decodes left to right; drop the diffusion options, or try demo-diffusion")
        exact = self.preset == "exact"
        default_threshold = None if exact or self.steps else 0.9
        return Blockwise(
            block=self.block or ((rules.block or request.max_tokens) if exact else 32),
            steps=self.steps,
            threshold=default_threshold if self.threshold is None else self.threshold,
            cache=self.cache or ("none" if exact else "dual"),
            order=self.order or (rules.order if exact else "confidence"),
        ).start(request, rules)
