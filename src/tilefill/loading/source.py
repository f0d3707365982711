"""The one interface to every kind of thing that a model's name can stand for."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tilefill.checkpoint import recipe
from tilefill.checkpoint.cache import cached_pack
from tilefill.checkpoint.packed import Packed, write_packed
from tilefill.graph.spec import ModelSpec
from tilefill.text.tokenizer import Tokenizer
from tilefill.tiles.formats import Format
from tilefill.tiles.layout import Bytes
from tilefill.tiles.quantize import Floats

Name = str | os.PathLike[str]
Reader = Callable[[str, slice], Floats]
"""Reads some outputs of a tensor, by its neutral name."""
Bands = Iterable[tuple[str, Bytes]]
RANDOM_ORIGIN = "random weights"


class CacheKey(NamedTuple):
    paths: Sequence[Path]
    """What the weights are made from. With none, the source's name identifies them."""
    fingerprint: Callable[[], str]


@dataclass(frozen=True)
class Source:
    """A model whose weights have not been packed or mapped yet."""

    name: str
    spec: ModelSpec
    quant: str
    formats: Mapping[str, Format]
    tokenizer: Callable[[], Tokenizer]
    bands: Callable[[int], Bands]
    """The packed bytes of each tensor in turn, given a number of threads to make them with."""
    home: CacheKey | Callable[[], Packed]
    """Its place in the cache, or how to open it if it is packed already."""
    origin: str
    """What a packed folder says that it was made from."""
    reader: Callable[[], Reader] | None = None
    """For the original weights, where there are any."""
    gguf: Path | None = None

    @property
    def weight_bytes(self) -> int:
        return recipe.packed_size(self.spec, self.formats)

    @property
    def random_weights(self) -> bool:
        return self.origin == RANDOM_ORIGIN

    def weights(self, threads: int) -> Packed:
        if not isinstance(self.home, CacheKey):
            return self.home()
        origin = f"{self.home.fingerprint()} recipe {recipe.REVISION}"
        identity = f"{os.pathsep.join(map(str, self.home.paths)) or self.name} {self.quant}"

        def write(folder: Path) -> None:
            write_packed(folder, self.spec, self.quant, origin, self.formats, self.bands(threads))

        label = f"{Path(self.name).name or self.spec.family}-{self.quant}"
        return cached_pack(label, identity, origin, write, name=self.name, sources=self.home.paths)
