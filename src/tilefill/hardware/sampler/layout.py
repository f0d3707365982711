"""The sizes of one sampling step, and where its data lies."""

from dataclasses import dataclass

from tilefill.errors import InvalidOption

MAX_VLEN = KEYS = 8192
"""The base NPU tells this many neighbouring logits apart."""
MAX_LOGITS, MAX_POSITIONS = 1 << 29, 1 << 16


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@dataclass(frozen=True)
class Layout:
    """Addresses count elements. The mask starts Vector SRAM, and the tokens start Int SRAM."""

    batch: int
    block: int
    vocab: int
    vlen: int
    mx_block: int
    chunk: int | None = None
    """Edge mode holds this many logits, rounded up to whole vectors. None is performance mode."""
    resident: int = 1
    """Performance mode holds this many whole sequences."""

    def __post_init__(self) -> None:
        if self.positions > MAX_POSITIONS or self.positions * self.pitch > MAX_LOGITS:
            raise InvalidOption(
                f"{self.positions:,} positions of {self.pitch:,} logits are over the limit of {MAX_POSITIONS:,} "
                f"positions or {MAX_LOGITS:,} logits; lower --batch, to which time is proportional"
            )

    @property
    def positions(self) -> int:
        return self.batch * self.block

    @property
    def vectors(self) -> int:
        """In a position's logits."""
        return -(-self.vocab // self.vlen)

    @property
    def pitch(self) -> int:
        """From one position's logits to the next one's."""
        return _round_up(self.vectors * self.vlen, self.mx_block)

    @property
    def held_vectors(self) -> int:
        """How much of a position is on chip at once."""
        return min(-(-self.chunk // self.vlen), self.vectors) if self.chunk else self.vectors

    @property
    def transfer(self) -> int:
        return self.positions

    @property
    def confidence(self) -> int:
        return 2 * self.positions

    @property
    def buffer(self) -> int:
        return 3 * self.positions

    @property
    def candidates(self) -> int:
        """In Int SRAM."""
        return self.positions

    @property
    def keyed_vectors(self) -> int:
        return min(self.held_vectors, KEYS // self.vlen)

    @property
    def keys(self) -> int:
        """After the buffer, the base NPU has its keys, a scratch copy as long, and its marks."""
        sequences = min(self.resident, self.batch)
        return self.buffer + (self.held_vectors * self.vlen if self.chunk else sequences * self.block * self.pitch)

    @property
    def scratch(self) -> int:
        return self.keys + self.keyed_vectors * self.vlen

    @property
    def marks(self) -> int:
        return self.scratch + self.keyed_vectors * self.vlen
