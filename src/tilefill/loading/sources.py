"""The kinds of thing that a model's name can stand for, behind one interface."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tilefill import families
from tilefill.checkpoint import recipe
from tilefill.checkpoint.cache import cached_pack
from tilefill.checkpoint.packed import BandPacker, Packed, write_packed
from tilefill.checkpoint.source import Checkpoint, open_checkpoint
from tilefill.errors import InvalidOption
from tilefill.families.shapes import shape_spec
from tilefill.graph.spec import ModelSpec
from tilefill.progress import notice, size_text
from tilefill.text.tokenizer import Tokenizer
from tilefill.tiles.formats import Format
from tilefill.tiles.layout import Bytes, pack

Name = str | os.PathLike[str]
_SHAPE_PREFIX = "shape:"


@dataclass(frozen=True)
class Source:
    """A model whose weights have not been packed or mapped yet."""

    name: str
    spec: ModelSpec
    quant: str
    weight_bytes: int
    tokenizer: Callable[[], Tokenizer]
    weights: Callable[[int], Packed]
    """Given a number of threads to pack with."""
    random_weights: bool = False


def open_source(name: Name, quant: str = "auto", adapter: Name | None = None) -> Source:
    """Find a model and read its config. No weights are fetched until they are asked for."""
    if isinstance(name, str) and name.startswith(_SHAPE_PREFIX) and not os.path.exists(name):  # noqa: PTH110
        if adapter is not None:
            raise InvalidOption(f"{name} has random weights, so an adapter cannot apply; drop the adapter")
        return _shape_source(name, quant)
    return _checkpoint_source(name, quant, adapter)


def _checkpoint_source(name: Name, quant: str, adapter: Name | None) -> Source:
    configs = open_checkpoint(name, adapter, weights=False)
    spec = families.describe(configs)
    quant = recipe.resolve_quant(quant, spec)
    size = recipe.packed_size(spec, quant)

    def announce(_checkpoint: Checkpoint, download: int) -> None:
        notice(f"Downloading {size_text(download)} for {configs.name}; packed to {quant} it takes {size_text(size)}.")

    def weights(threads: int) -> Packed:
        checkpoint = open_checkpoint(name, adapter, before_download=announce)
        names = families.tensor_names(checkpoint, spec)

        def pack_band(tensor: str, outputs: slice, format: Format) -> Bytes:
            return pack(checkpoint.read(names[tensor], outputs), format)

        folders = os.pathsep.join(map(str, checkpoint.folders))
        label = checkpoint.folders[0].name if os.path.exists(name) else configs.name  # noqa: PTH110
        return _cached(label, folders, checkpoint.fingerprint(), spec, quant, pack_band, threads)

    return Source(configs.name, spec, quant, size, lambda: Tokenizer.from_folders(*configs.folders), weights)


def _shape_source(name: str, quant: str) -> Source:
    spec = shape_spec(name.removeprefix(_SHAPE_PREFIX))
    quant = recipe.resolve_quant(quant, spec)
    shapes = spec.tensor_shapes()

    @cache  # Repeated bands cost the kernels as much as distinct ones, and are far quicker to make.
    def random_band(shape: tuple[int, ...], format: Format) -> Bytes:
        if len(shape) == 1:
            return pack(np.ones(shape, np.float32), format)
        return pack(np.random.default_rng(shape).standard_normal(shape, np.float32) * 0.02, format)

    def pack_band(tensor: str, outputs: slice, format: Format) -> Bytes:
        return random_band((outputs.stop - outputs.start, *shapes[tensor][1:]), format)

    def weights(threads: int) -> Packed:
        return _cached(name, name, "random", spec, quant, pack_band, threads)

    return Source(name, spec, quant, recipe.packed_size(spec, quant), Tokenizer.of_bytes, weights, random_weights=True)


def _cached(
    label: str, identity: str, fingerprint: str, spec: ModelSpec, quant: str, pack_band: BandPacker, threads: int
) -> Packed:
    origin = f"{fingerprint} recipe {recipe.REVISION}"

    def write(folder: Path) -> None:
        write_packed(folder, spec, quant, origin, recipe.formats_for(spec, quant), pack_band, threads)

    return cached_pack(f"{label}-{quant}", f"{identity} {quant}", origin, write)
