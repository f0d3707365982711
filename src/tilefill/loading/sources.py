"""The kinds of thing that a model's name can stand for, behind one interface."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tilefill import families
from tilefill.checkpoint import recipe
from tilefill.checkpoint.bands import packed_bands
from tilefill.checkpoint.cache import cached_pack
from tilefill.checkpoint.packed import MANIFEST, Packed, open_packed, read_manifest, write_packed
from tilefill.checkpoint.source import Checkpoint, open_checkpoint
from tilefill.errors import InvalidOption
from tilefill.families.shapes import shape_spec
from tilefill.graph.spec import ModelSpec
from tilefill.progress import notice, size_text
from tilefill.text.tokenizer import Tokenizer
from tilefill.tiles.formats import Format
from tilefill.tiles.layout import Bytes, pack
from tilefill.tiles.quantize import Floats

Name = str | os.PathLike[str]
Reader = Callable[[str, slice], Floats]
"""Reads some outputs of a tensor, by its neutral name."""
RANDOM_ORIGIN = "random weights"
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
    reader: Callable[[], Reader] | None = None
    """For the original weights, where there are any."""
    random_weights: bool = False


def open_source(name: Name, quant: str = "auto", adapter: Name | None = None) -> Source:
    """Find a model and read its config. No weights are fetched until they are asked for."""
    folder = Path(os.path.expanduser(name)) if isinstance(name, str | os.PathLike) else None  # noqa: PTH111
    # Unlike pathlib, os.path raises nothing for a name too long to be a path.
    if folder and os.fspath(name) and os.path.exists(folder / MANIFEST):  # noqa: PTH110
        source = _packed_source(os.fspath(name), folder, quant)
    elif isinstance(name, str) and name.startswith(_SHAPE_PREFIX) and not os.path.exists(name):  # noqa: PTH110
        source = _shape_source(name, quant)
    else:
        return _checkpoint_source(name, quant, adapter)
    if adapter is not None:
        raise InvalidOption(f"{name} has no original weights to merge an adapter into; apply it to the checkpoint")
    return source


def rounded_bands(spec: ModelSpec, quant: str, read: Reader, threads: int) -> Iterable[tuple[str, Bytes]]:
    formats = recipe.formats_for(spec, quant)
    return packed_bands(spec, lambda tensor, outputs: pack(read(tensor, outputs), formats[tensor]), threads)


def _checkpoint_source(name: Name, quant: str, adapter: Name | None) -> Source:
    configs = open_checkpoint(name, adapter, weights=False)
    spec = families.describe(configs)
    quant = recipe.resolve_quant(quant, spec)
    size = recipe.packed_size(spec, quant)

    def announce(_checkpoint: Checkpoint, download: int) -> None:
        notice(f"Downloading {size_text(download)} for {configs.name}; packed to {quant} it takes {size_text(size)}.")

    @cache
    def fetched() -> Checkpoint:
        return open_checkpoint(name, adapter, before_download=announce)

    def reader() -> Reader:
        return families.tensor_reader(fetched(), spec)

    def weights(threads: int) -> Packed:
        bands = rounded_bands(spec, quant, reader(), threads)
        folders = os.pathsep.join(map(str, configs.folders))
        return _cached(Path(configs.name).name or spec.family, folders, fetched().fingerprint(), spec, quant, bands)

    return Source(configs.name, spec, quant, size, lambda: Tokenizer.from_folders(*configs.folders), weights, reader)


def _packed_source(name: str, folder: Path, quant: str) -> Source:
    manifest = read_manifest(folder)
    if quant not in ("auto", manifest.quant):
        raise InvalidOption(f"{name} is already packed to {manifest.quant}; drop quant, or pack its checkpoint again")
    shapes = manifest.spec.tensor_shapes()
    size = sum(format.packed_bytes(shapes[tensor]) for tensor, (format, _, _) in manifest.entries.items())
    return Source(
        name,
        manifest.spec,
        manifest.quant,
        size,
        lambda: Tokenizer.from_folders(folder),
        lambda _threads: open_packed(folder),
        random_weights=manifest.origin == RANDOM_ORIGIN,
    )


def _shape_source(name: str, quant: str) -> Source:
    spec = shape_spec(name.removeprefix(_SHAPE_PREFIX))
    quant = recipe.resolve_quant(quant, spec)
    shapes, formats = spec.tensor_shapes(), recipe.formats_for(spec, quant)

    @cache  # Repeated bands cost the kernels as much as distinct ones, and are far quicker to make.
    def random_band(shape: tuple[int, ...], format: Format) -> Bytes:
        if len(shape) == 1:
            return pack(np.ones(shape, np.float32), format)
        return pack(np.random.default_rng(shape).standard_normal(shape, np.float32) * 0.02, format)

    def pack_band(tensor: str, outputs: slice) -> Bytes:
        return random_band((outputs.stop - outputs.start, *shapes[tensor][1:]), formats[tensor])

    def weights(threads: int) -> Packed:
        return _cached(name, name, RANDOM_ORIGIN, spec, quant, packed_bands(spec, pack_band, threads))

    return Source(name, spec, quant, recipe.packed_size(spec, quant), Tokenizer.of_bytes, weights, random_weights=True)


def _cached(
    label: str, identity: str, fingerprint: str, spec: ModelSpec, quant: str, bands: Iterable[tuple[str, Bytes]]
) -> Packed:
    origin = f"{fingerprint} recipe {recipe.REVISION}"

    def write(folder: Path) -> None:
        write_packed(folder, spec, quant, origin, recipe.formats_for(spec, quant), bands)

    return cached_pack(f"{label}-{quant}", f"{identity} {quant}", origin, write)
