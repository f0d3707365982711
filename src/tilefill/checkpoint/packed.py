"""A packed folder: a manifest, and one file of tiles in order of use. See docs/formats.md."""

import contextlib
import errno
import hashlib
import json
import mmap
import os
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilefill.errors import CorruptFile, TilefillError, UnsupportedModel
from tilefill.files import cache_root, read_json
from tilefill.graph.spec import ModelSpec
from tilefill.progress import progress_bar, size_text
from tilefill.tiles.formats import FORMATS, TILE, Format
from tilefill.tiles.layout import Bytes, Tensor

MANIFEST, WEIGHTS = "tilefill.json", "weights.bin"
_FORMAT, _VERSION = "tilefill-packed", 1
_ALIGNMENT = 4096
_BAND_WEIGHTS = 1 << 21
_MAX_WORKERS = 8
_CLOCK_TICK_NS = 20_000_000

BandPacker = Callable[[str, slice, Format], Bytes]
"""Packs some outputs of a named tensor. Threads call it together."""


@dataclass(frozen=True)
class Packed:
    spec: ModelSpec
    quant: str
    origin: str
    """Identifies what the weights were made from."""
    tensors: dict[str, Tensor]


@contextlib.contextmanager
def new_folder(target: Path, scratch: Path) -> Iterator[Path]:
    """Fill `scratch`, which then becomes `target` at once, or is removed if anything goes wrong."""
    try:
        scratch.mkdir(parents=True)
        yield scratch
        scratch.replace(target)
    except OSError as error:
        remedy = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "check its permissions"
        raise TilefillError(f"cannot write {target}: {error.strerror}; {remedy} or use another folder") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_packed(
    folder: Path,
    spec: ModelSpec,
    quant: str,
    origin: str,
    formats: Mapping[str, Format],
    pack: BandPacker,
    threads: int,
) -> None:
    """Stream the tensors band by band, so that memory stays small whatever the model's size."""
    shapes = spec.tensor_shapes()
    total = sum(formats[name].packed_bytes(shape) for name, shape in shapes.items())
    if total > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"the weights take {size_text(total)} and {size_text(free)} is free")
    entries: dict[str, dict[str, Any]] = {}
    with (folder / WEIGHTS).open("wb") as file, progress_bar(f"Packing to {quant}", total) as advance:
        for name, band in _packed_bands(shapes, formats, pack, min(threads, _MAX_WORKERS)):
            if name not in entries:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                entries[name] = {"format": formats[name].name, "offset": file.tell(), "crc32": 0}
            file.write(band.data)
            entries[name]["crc32"] = zlib.crc32(band.data, entries[name]["crc32"])
            advance(len(band))
        file.flush()
        os.fsync(file.fileno())
    model = {"spec": asdict(spec), "quant": quant, "origin": origin, "tensors": entries}
    manifest = {"format": _FORMAT, "version": _VERSION, "crc32": _checksum(model), "model": model}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def _packed_bands(
    shapes: Mapping[str, tuple[int, ...]], formats: Mapping[str, Format], pack: BandPacker, workers: int
) -> Iterator[tuple[str, Bytes]]:
    ahead: deque[tuple[str, Future[Bytes]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for name, shape in shapes.items():
            outputs = shape[0] if len(shape) == 1 else max(1, _BAND_WEIGHTS // shape[1] // TILE) * TILE
            for start in range(0, shape[0], outputs):
                ahead.append(
                    (name, pool.submit(pack, name, slice(start, min(start + outputs, shape[0])), formats[name]))
                )
                if len(ahead) > workers:
                    yield ahead[0][0], ahead.popleft()[1].result()
        yield from ((name, future.result()) for name, future in ahead)


def _checksum(model: object) -> int:
    return zlib.crc32(json.dumps(model, sort_keys=True).encode())


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = read_json(path)
    if manifest.get("format") == _FORMAT and manifest.get("version") != _VERSION:
        raise UnsupportedModel(f"{path} has format version {manifest.get('version')!r}; upgrade tilefill to open it")
    model = manifest.get("model")
    if not isinstance(model, dict) or manifest.get("crc32") != _checksum(model):
        raise CorruptFile(f"{path} is damaged or has been edited; copy or pack the model again")
    return model


def open_packed(folder: Path) -> Packed:
    """Map the weights, after checking that they are the bytes that were written."""
    model = read_manifest(folder)
    try:
        return _map_weights(model, folder / WEIGHTS)
    except (KeyError, TypeError) as error:  # a sound checksum over fields that another release wrote
        raise UnsupportedModel(f"{folder / MANIFEST} has unknown or missing fields; pack the model again") from error


def _map_weights(model: dict[str, Any], path: Path) -> Packed:
    spec = ModelSpec.from_json(model["spec"])
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise CorruptFile(f"cannot read {path} ({error}); copy or pack the model again") from error
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    data, tensors = np.frombuffer(mapping, np.uint8), {}
    for name, shape in spec.tensor_shapes().items():
        format, start = FORMATS[model["tensors"][name]["format"]], model["tensors"][name]["offset"]
        if (end := start + format.packed_bytes(shape)) > len(data):
            raise CorruptFile(f"{path} is cut short inside {name}; copy or pack the model again")
        tensors[name] = Tensor(data[start:end], format, shape)

    # Any write changes the file's times, so a file that has passed once need not be read again.
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, _checksum(model))
    stamp = cache_root() / "verified" / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    if not os.path.exists(stamp):  # noqa: PTH110 (unlike pathlib, it raises nothing for an unreadable cache)
        for name, tensor in tensors.items():
            if zlib.crc32(tensor.data.data) != model["tensors"][name]["crc32"]:
                raise CorruptFile(f"{path} is damaged inside {name}; copy or pack the model again")
        # File times are coarse: a write within the same tick as the last would leave them as they are.
        if abs(time.time_ns() - status.st_ctime_ns) > _CLOCK_TICK_NS:
            with contextlib.suppress(OSError):
                stamp.parent.mkdir(parents=True, exist_ok=True)
                stamp.touch()
    return Packed(spec, model["quant"], model["origin"], tensors)
